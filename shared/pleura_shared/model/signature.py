"""A coordinator's signature on a model file. It covers the card and every weight, and checking it needs no torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_der_public_key
from safetensors import safe_open

from pleura_shared.errors import PleuraError
from pleura_shared.identity import PrivateKey, PublicKey, digest, fingerprint, is_signed, public_bytes, sign
from pleura_shared.model.card import METADATA_KEY
from pleura_shared.records import Record

if TYPE_CHECKING:
    from numpy.typing import NDArray

SIGNATURE_KEY = "pleura.signature"


class Signature(Record):
    key: bytes  # DER
    value: bytes


def signature_on(card: str, tensors: Mapping[str, "NDArray"], key: PrivateKey) -> str:
    return Signature(key=public_bytes(key.public_key()), value=sign(key, _content(card, tensors))).model_dump_json()


def read_signer(path: Path) -> str | None:
    """The fingerprint of the coordinator that signed this model, if one did. Raises if it has changed since."""
    with safe_open(path, "np") as file:
        if SIGNATURE_KEY not in (metadata := file.metadata()):
            return None
        try:
            signature = Signature.model_validate_json(metadata[SIGNATURE_KEY])
            key = load_der_public_key(signature.key)
            content = _content(metadata[METADATA_KEY], {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
            if isinstance(key, PublicKey) and is_signed(key, content, signature.value):
                return fingerprint(key)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            pass
    raise PleuraError(f"{path} does not match its signature: it is damaged, or was changed. Get it again.")


def _content(card: str, tensors: Mapping[str, "NDArray"]) -> bytes:
    described = {name: [array.dtype.name, array.shape, digest(array.tobytes())] for name, array in tensors.items()}
    return json.dumps(["pleura model", card, described], sort_keys=True).encode()
