"""Lets a simulation's processes end with their parent, even if it is killed."""

import os
import threading

LIFELINE_VARIABLE = "PLEURA_STOP_WITH_STDIN"


def hold_lifeline() -> None:
    """The parent holds our standard input open and never writes to it, so a read returns only when it is gone."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.get(LIFELINE_VARIABLE):
        threading.Thread(target=wait, daemon=True).start()
