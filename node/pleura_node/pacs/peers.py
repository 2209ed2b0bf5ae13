"""The DICOM applications that we talk to, as the operator names them."""

import ipaddress
import re
import socket
from dataclasses import dataclass
from typing import Self

from pleura_shared.errors import PleuraError

_PEER = re.compile(r"(?P<title>[^@]*)(@(\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\s]+))(:(?P<port>\d{1,5}))?)?")


def check_title(text: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title := text.strip()):
        raise PleuraError(f"{text!r} is not an AE title, which has 1 to 16 ASCII characters and no backslash.")
    return title


@dataclass(frozen=True)
class Destination:
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _PEER.fullmatch(text.strip())
        if not found or not 0 < int(found["port"] or 0) < 2**16:
            raise PleuraError(f"--send-to takes TITLE@HOST:PORT, such as PACS@pacs.example.org:104, not {text!r}.")
        return cls(check_title(found["title"]), found["host"] or found["ipv6"], int(found["port"]))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


@dataclass(frozen=True)
class Caller:
    title: str
    addresses: frozenset[str] | None  # None is any that can reach us, which is allowed only on loopback

    @classmethod
    def parse(cls, text: str, interface: str) -> Self:
        if not (found := _PEER.fullmatch(text.strip())):
            raise PleuraError(f"--allow takes TITLE or TITLE@HOST, not {text!r}.")
        title, host = check_title(found["title"]), found["host"] or found["ipv6"]
        if not host and not all(ipaddress.ip_address(address).is_loopback for address in _addresses(interface)):
            raise PleuraError(f"Anyone on the network can claim a title. Name its machine too: --allow {title}@HOST.")
        return cls(title, _addresses(host) if host else None)

    def matches(self, title: str, address: str) -> bool:
        return title.strip() == self.title and (self.addresses is None or address in self.addresses)


def _addresses(host: str) -> frozenset[str]:
    try:
        return frozenset(str(found[4][0]) for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise PleuraError(f"The host {host!r} could not be found. Check its spelling, or give its address.") from error
