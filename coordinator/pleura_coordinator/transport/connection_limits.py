"""Limits on connections, from the moment that they are accepted. Strangers cannot crowd out a site."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

MAX_STRANGERS, MAX_FROM_AN_ADDRESS, MAX_FROM_A_SITE = 512, 128, 32
STRANGER_SECONDS = 30  # to shake hands, and to enrol


class Door(socket.socket):
    """A listening socket. A connection is a stranger's until it shows a certificate. Past a limit, the oldest goes."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())
        self._strangers: dict[socket.socket, str] = {}  # with their addresses, oldest first
        self._sites: dict[str, list[socket.socket]] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._strangers = {other: host for other, host in self._strangers.items() if _is_open(other)}
        self._strangers[connection] = address[0]
        neighbours = [other for other, host in self._strangers.items() if host == address[0]]
        for other in (*neighbours[:-MAX_FROM_AN_ADDRESS], *list(self._strangers)[:-MAX_STRANGERS]):
            self._turn_away(other)
        asyncio.get_running_loop().call_later(STRANGER_SECONDS, self._turn_away, connection)
        return connection, address

    def recognise(self, descriptor: int, site_key: str) -> None:
        for connection in [other for other in self._strangers if other.fileno() == descriptor]:
            del self._strangers[connection]
            own = [*filter(_is_open, self._sites.get(site_key, ())), connection]
            self._sites[site_key] = own[-MAX_FROM_A_SITE:]
            for other in own[:-MAX_FROM_A_SITE]:
                _hang_up(other)

    def _turn_away(self, connection: socket.socket) -> None:
        if self._strangers.pop(connection, None):
            _hang_up(connection)


def _is_open(connection: socket.socket) -> bool:
    return connection.fileno() != -1


def _hang_up(connection: socket.socket) -> None:
    """The event loop owns the socket, and closes it when it sees the end."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
