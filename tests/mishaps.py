"""What can befall the command's process. Each is a `prepare` function for `processes.Command`."""

import os
import resource
import signal
from pathlib import Path

from pleura_node.imaging import decoding


def cap_memory():
    """At 1 GiB more than it has now."""
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)


def faulty_decoder():
    """It runs out of memory once for the patient HUNGRY, and always kills the process for FATAL."""
    decode, shortages = decoding.stored_values, [MemoryError]

    def stored_values(dataset, detail):
        if dataset.PatientID == "FATAL":
            os.kill(os.getpid(), signal.SIGKILL)
        if dataset.PatientID == "HUNGRY" and shortages:
            raise shortages.pop()
        return decode(dataset, detail)

    decoding.stored_values = stored_values


def die_before_filing():
    """`pleura review` has then stored a decision, and done nothing about it."""
    from pleura_node.review.filing import Filing

    Filing.file = lambda *_: os._exit(9)
