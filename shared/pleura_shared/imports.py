"""Importing a library without its changes to the caller's process."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def root_logger_kept() -> Iterator[None]:
    """Opacus calls `logging.basicConfig` as it is imported, which does nothing while the root logger has a handler."""
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        yield
    finally:
        root.removeHandler(placeholder)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Rich draws a number from `random` as it is imported."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def variable_kept(name: str) -> Iterator[None]:
    """OpenCLIP sets an environment variable as it is imported."""
    value = os.environ.get(name)
    try:
        yield
    finally:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
