"""Messages as bytes. They travel as MessagePack, which carries weights as they are, where JSON would need base64."""

from typing import TypeVar

import msgpack
from pydantic import TypeAdapter

from pleura_shared.records import Record

Kind = TypeVar("Kind")


def encode(message: Record) -> bytes:
    return msgpack.packb(message.model_dump())


def decode(kind: TypeAdapter[Kind], body: bytes) -> Kind:
    """Raises ValueError unless the body is one whole message of that kind."""
    return kind.validate_python(msgpack.unpackb(body))
