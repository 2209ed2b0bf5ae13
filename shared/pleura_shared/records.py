"""The base of every message and stored record, and the names that they hold."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from pleura_shared.errors import PleuraError, explain
from pleura_shared.files import write_atomically


def fold(text: str) -> str:
    """One spelling for names that differ only in letter case, spacing, invisible characters or Unicode form."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return "".join(filter(str.isprintable, " ".join(words))).strip()


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,62}(?<![ .])", text) or len(text.encode()) > 64:
        raise ValueError("a name has 1 to 63 letters, digits, spaces, dots, hyphens or underscores")
    return text


Name = Annotated[str, AfterValidator(_name)]  # of a site or a structure; safe in a path and a certificate
RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"
    )


class Stored(Record):
    """A record that outlives the release that wrote it."""

    format_version: int = 1

    @classmethod
    def parse(cls, text: str | bytes, source: object) -> Self:
        try:
            check_version(json.loads(text)["format_version"], cls.model_fields["format_version"].default, source)
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise PleuraError(f"{source} is damaged: {explain(error)}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise PleuraError(f"{source} is damaged or was not written by pleura.") from error

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def load_if_there(cls, path: Path) -> Self | None:
        return cls.load(path) if path.exists() else None

    def store(self, path: Path, *, durable: bool = True) -> None:
        write_atomically(path, self.model_dump_json(indent=1).encode(), private=True, durable=durable)


def check_version(found: int, known: int, source: object) -> None:
    if found > known:
        raise PleuraError(f"{source} has format version {found}, and this pleura reads up to {known}. Upgrade pleura.")


def check_name(text: str, what: str) -> str:
    try:
        return _name(text)
    except ValueError as error:
        raise PleuraError(f"{text!r} cannot name a {what}: {error}.") from error
