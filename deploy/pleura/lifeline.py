"""What ties a simulation's processes to their parent. They end with it, even if it is killed."""

import os
import threading

LIFELINE_VARIABLE = "PLEURA_SIMULATION"
HURRIED, SCHEDULED = "hurried", "scheduled"


def in_a_hurry() -> bool:
    return os.environ.get(LIFELINE_VARIABLE) == HURRIED


def hold_lifeline() -> None:
    """The parent holds our standard input open and never writes to it, so a read returns only when it is gone."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.get(LIFELINE_VARIABLE):
        threading.Thread(target=wait, daemon=True).start()
