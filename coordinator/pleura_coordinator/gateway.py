"""The one port: enrolment for the invited, and the Fleet API for sites whose certificate is on the roster."""

import asyncio
import logging
import ssl

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from pleura_coordinator.flower import KEY_HEADER, FleetGrid, key_header
from pleura_coordinator.roster import Roster
from pleura_shared.errors import PleuraError
from pleura_shared.wire import MAX_BODY_BYTES, Enrolment

_MAX_ENROLMENT_BYTES = 8192
log = logging.getLogger(__name__)


class CertificateProtocol(H11Protocol):
    """uvicorn does not show an application its client's certificate, so this puts it in the request's state."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        self.app_state = {"certificate": certificate and ssl.DER_cert_to_PEM_cert(certificate)}


class Gateway:
    def __init__(self, roster: Roster, grid: FleetGrid) -> None:
        self._roster, self._grid, self._fleet = roster, grid, grid.app()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = await self._route(Request(scope, receive))
        await handler(scope, receive, send)

    async def _route(self, request: Request) -> ASGIApp:
        """Decides before any body is read."""
        enrolling = request.method == "POST" and request.url.path == "/enrol"
        limit = _MAX_ENROLMENT_BYTES if enrolling else MAX_BODY_BYTES
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > limit:
            return PlainTextResponse(f"A body must state its length, of at most {limit} bytes.", 413)
        if enrolling:
            return await self._enrol(request)
        if not request.url.path.startswith("/v1/fleet/"):
            return PlainTextResponse("Not found.", 404)
        for member in self._roster.read().members.values():
            if member.certificate == request.state.certificate and request.headers.get(KEY_HEADER) == key_header(
                member.key
            ):
                self._grid.node_id(member.key)
                return self._fleet
        return PlainTextResponse("This needs the certificate of an enrolled site.", 403)

    async def _enrol(self, request: Request) -> Response:
        try:
            enrolment = Enrolment.model_validate_json(await request.body())
            return PlainTextResponse(await run_in_threadpool(self._roster.enrol, enrolment))
        except ValueError:
            return PlainTextResponse("the request was malformed. Check that both sides run the same pleura.", 400)
        except PleuraError as error:
            log.warning("Refused an invite: %s", error)
            return PlainTextResponse(str(error), 403)
