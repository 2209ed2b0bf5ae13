"""The `pleura` command, the demo and the one-machine federation."""

from pleura_shared import __version__

__all__ = ["__version__"]
