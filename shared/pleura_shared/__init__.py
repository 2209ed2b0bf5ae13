"""What hospitals and the coordinator have in common: networks, files, messages and phantoms."""

__version__ = "0.1.0"
