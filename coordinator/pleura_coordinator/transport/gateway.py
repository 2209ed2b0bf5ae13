"""The one port: enrolment for the invited, and the Fleet API for sites whose key is on the roster."""

import asyncio
import logging
import ssl
import time
from collections import deque
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from pleura_coordinator.state.roster import Listing, Roster
from pleura_coordinator.transport.connection_limits import ConnectionLimiter
from pleura_coordinator.transport.flower import KEY_HEADER, FleetGrid, key_header
from pleura_shared import __version__
from pleura_shared.errors import PleuraError
from pleura_shared.identity import certified_key
from pleura_shared.protocol.messages import MAX_BODY_BYTES, MAX_ENROLMENT_BYTES, PROTOCOL, PROTOCOL_HEADER, Enrolment

FAILURES_A_MINUTE = 10  # to enrol, from one address
_REMEMBERED_FAILURES = 10_000
log = logging.getLogger(__name__)


def certificate_protocol(limiter: ConnectionLimiter) -> type[H11Protocol]:
    """uvicorn does not show an application its client's certificate, so this puts its key in the request's state."""

    class Protocol(H11Protocol):
        def __init__(self, *, app_state: dict[str, Any], **options: Any) -> None:
            self._own_state = app_state | {"key": None}
            super().__init__(app_state=self._own_state, **options)

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if certificate := transport.get_extra_info("ssl_object").getpeercert(binary_form=True):
                key = key_header(certified_key(ssl.DER_cert_to_PEM_cert(certificate)))
                self._own_state["key"] = key
                limiter.identify(transport.get_extra_info("socket").fileno(), key)

    return Protocol


class Gateway:
    def __init__(self, roster: Roster, grid: FleetGrid) -> None:
        self._roster, self._grid, self._fleet = roster, grid, grid.app()
        self._failures: deque[tuple[float, str]] = deque(maxlen=_REMEMBERED_FAILURES)
        self._listing, self._member_keys = Listing(), set[str]()  # as the roster was last read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            handler = await self._route(Request(scope, receive))
            await handler(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _route(self, request: Request) -> ASGIApp:
        """Decides before any body is read."""
        enrolling = request.url.path == "/enrol"
        limit = MAX_ENROLMENT_BYTES if enrolling else MAX_BODY_BYTES
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > limit:
            return PlainTextResponse(f"A body must state its length, of at most {limit} bytes.", 413)
        if request.method != "POST" or not (enrolling or request.url.path in self._grid.routes):
            return PlainTextResponse("Not found.", 404)
        if not enrolling and not self._is_from_a_member(request):
            return PlainTextResponse("This needs the certificate of an enrolled site.", 403)
        if request.headers.get(PROTOCOL_HEADER) != str(PROTOCOL):
            return PlainTextResponse(f"{__version__}, with protocol {PROTOCOL}", 426)
        return await self._enrol(request) if enrolling else self._fleet

    def _is_from_a_member(self, request: Request) -> bool:
        """The key that TLS proved must be the one that Flower will check, and be on the roster."""
        if (listing := self._roster.read()) is not self._listing:
            self._listing, self._member_keys = listing, set(map(self._grid.header_of, listing.members.values()))
        key = request.state.key
        return key == request.headers.get(KEY_HEADER) and key in self._member_keys

    async def _enrol(self, request: Request) -> Response:
        now, address = time.monotonic(), request.client.host if request.client else ""
        while self._failures and self._failures[0][0] < now - 60:
            self._failures.popleft()
        if sum(host == address for _, host in self._failures) >= FAILURES_A_MINUTE:
            return PlainTextResponse("too many attempts came from this address. Wait a minute.", 429)
        attempt = now, address
        self._failures.append(attempt)  # until it succeeds, so that attempts at once count too
        try:
            enrolment = Enrolment.model_validate_json(await request.body())
            certificate = self._roster.enrol(enrolment)
        except ValueError:
            return PlainTextResponse("the request was malformed. Check that both sides run the same pleura.", 400)
        except PleuraError as error:
            log.warning("Refused an invite from %s: %s", address, error)
            return PlainTextResponse(str(error), 403)
        except OSError:
            return PlainTextResponse("it cannot write to its disk. The invite is still good.", 507)
        self._failures.remove(attempt)
        return PlainTextResponse(certificate)
