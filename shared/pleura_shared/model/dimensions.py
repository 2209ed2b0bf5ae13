"""Which network a model is. Reading it needs no torch."""

from typing import Annotated

from pydantic import Field

from pleura_shared.records import Record

SIDE = 256  # of the square on which films and masks are kept
MAX_WIDTH = 128
Width = Annotated[int, Field(ge=8, le=MAX_WIDTH, multiple_of=8)]  # group norm takes eight channels at a time


class Dimensions(Record):
    """The limits bound the time and memory that a round, or a model file, can ask of a site."""

    widths: tuple[Width, ...] = Field(default=(16, 32, 48, 64, 64), min_length=4, max_length=5)  # the finest first
    side: int = Field(default=SIDE, ge=128, le=SIDE, multiple_of=64)  # of the input; the logits have a quarter of it
