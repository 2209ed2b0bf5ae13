"""All that touches a patient: reading films, private training, the ledger, adaptation and results."""

from pleura_shared import __version__

__all__ = ["__version__"]
