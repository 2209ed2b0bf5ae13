"""What hospitals and the coordinator have in common: networks, files, messages and phantoms."""

import os

__version__ = "0.1.0"

# Flower reads these when it is imported. Every package of ours sets them first, by importing this one.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
