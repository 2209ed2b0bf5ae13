"""Messages as bytes. They travel as MessagePack, which carries weights as they are, where JSON would need base64."""

import hashlib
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


def signed_part(reply: bytes) -> bytes:
    """What a site signs. Processors make a SHA-256 twice as fast as the signature's own hash."""
    return b"pleura reply " + hashlib.sha256(reply).digest()
