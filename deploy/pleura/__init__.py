"""Segment, adapt and evaluate from Python. The package also holds the command, the demo and `simulate`."""

from importlib import import_module
from typing import TYPE_CHECKING

from pleura_shared import __version__

if TYPE_CHECKING:
    from pleura.api import (
        Adaptation,
        Findings,
        PleuraError,
        Row,
        Segmenter,
        UnusableFile,
        adapt,
        evaluate,
        segment_folder,
    )

__all__ = ["Findings", "PleuraError", "Row", "Segmenter", "UnusableFile", "__version__", "adapt", "evaluate"]
__all__ += ["Adaptation", "segment_folder"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    """Torch is imported at the first use, so that the command starts quickly."""
    if name in __all__:
        return getattr(import_module("pleura.api"), name)
    raise AttributeError(f"module 'pleura' has no attribute {name!r}")
