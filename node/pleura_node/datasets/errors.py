"""What the readers of labels raise."""

from pleura_node.imaging.film import UnusableFile


class BadLabel(UnusableFile):
    """The film can be read, but its label cannot."""
