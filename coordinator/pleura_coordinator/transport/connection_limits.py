"""Limits on connections, from the moment that they are accepted. Anonymous clients cannot crowd out a site."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

MAX_ANONYMOUS, MAX_FROM_AN_ADDRESS, MAX_FROM_A_SITE = 512, 128, 32
ANONYMOUS_SECONDS = 30  # to shake hands, and to enrol


class ConnectionLimiter(socket.socket):
    """A listening socket. A connection is anonymous until it shows a certificate. Past a limit, the oldest goes."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())
        self._anonymous: dict[socket.socket, str] = {}  # with their addresses, oldest first
        self._sites: dict[str, list[socket.socket]] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._anonymous = {other: host for other, host in self._anonymous.items() if _is_open(other)}
        self._anonymous[connection] = address[0]
        neighbours = [other for other, host in self._anonymous.items() if host == address[0]]
        for other in (*neighbours[:-MAX_FROM_AN_ADDRESS], *list(self._anonymous)[:-MAX_ANONYMOUS]):
            self._close_if_anonymous(other)
        asyncio.get_running_loop().call_later(ANONYMOUS_SECONDS, self._close_if_anonymous, connection)
        return connection, address

    def identify(self, descriptor: int, site_key: str) -> None:
        for connection in [other for other in self._anonymous if other.fileno() == descriptor]:
            del self._anonymous[connection]
            own = [*filter(_is_open, self._sites.get(site_key, ())), connection]
            self._sites[site_key] = own[-MAX_FROM_A_SITE:]
            for other in own[:-MAX_FROM_A_SITE]:
                _hang_up(other)

    def _close_if_anonymous(self, connection: socket.socket) -> None:
        if self._anonymous.pop(connection, None):
            _hang_up(connection)


def _is_open(connection: socket.socket) -> bool:
    return connection.fileno() != -1


def _hang_up(connection: socket.socket) -> None:
    """The event loop owns the socket, and closes it when it sees the end."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
