"""What ties a simulation's processes to their parent. They end with it, even if it is killed."""

import os
import shutil
import threading

SCRATCH_VARIABLE = "PLEURA_SIMULATION_SCRATCH"
UNTIMED_VARIABLE = "PLEURA_SIMULATION_UNTIMED"


def skips_reply_timing() -> bool:
    return bool(os.environ.get(SCRATCH_VARIABLE) and os.environ.get(UNTIMED_VARIABLE))


def hold_lifeline() -> None:
    """The parent holds our standard input open and never writes to it, so a read returns only when it is gone."""

    def wait(scratch: str) -> None:
        os.read(0, 1)
        shutil.rmtree(scratch, ignore_errors=True)  # it holds decoded films, and the parent can no longer remove it
        os._exit(1)

    if scratch := os.environ.get(SCRATCH_VARIABLE):
        threading.Thread(target=wait, args=(scratch,), daemon=True).start()
