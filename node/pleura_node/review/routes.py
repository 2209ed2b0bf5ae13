"""What the review page may ask for. Every address starts with a secret, so only its holder gets an answer."""

import json
import secrets
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from pydantic import Field

from pleura_node.outputs import RESULTS_CONTENTS
from pleura_node.results.report import templates
from pleura_node.review.session import Session
from pleura_shared.errors import PleuraError
from pleura_shared.records import Name, Record
from pleura_shared.structures import KNOWN, structure

MAX_REQUEST_BYTES = 16 * 2**20
_MAX_STRUCTURES = 64
_POLICY = (
    "default-src 'none'; img-src 'self' data:; style-src 'unsafe-inline'; script-src 'nonce-{}'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Cache-Control": "no-store",  # a browser's cache is no place for films
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Drawing(Record):
    masks: Annotated[dict[Name, list[int]], Field(max_length=_MAX_STRUCTURES)]
    patient: Annotated[str, Field(max_length=64, pattern=r"^[^\x00-\x1f]*$")] = ""


def review_app(session: Session, token: str, port: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(_routes(session), prefix=f"/{token}")

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = _refusal(request, token, port) or await answer(request)
        response.headers.update(_HEADERS)
        return response

    app.add_exception_handler(PleuraError, lambda _, error: _text(409, str(error)))
    app.add_exception_handler(OSError, lambda _, error: _text(500, str(error)))
    app.add_exception_handler(MemoryError, lambda *_: _text(500, "There was not enough memory for this film."))
    app.add_exception_handler(RequestValidationError, lambda *_: _text(422, "That request is malformed."))
    return app


def _refusal(request: Request, token: str, port: int) -> Response | None:
    """A cookie would be sent to every other user's port on this machine too, so the secret is in the path."""
    host, origin = request.headers.get("host"), request.headers.get("origin")
    if host not in (f"127.0.0.1:{port}", f"localhost:{port}"):
        return _text(403, "This page answers only at its own address.")
    if origin != f"http://{host}" and (origin is not None or request.method != "GET"):
        return _text(403, "Only the review page itself may ask this.")
    offered = request.scope["path"].removeprefix("/").partition("/")[0]
    if not secrets.compare_digest(offered.encode(errors="replace"), token.encode()):
        return _text(403, "Open the address that `pleura review` printed. It is new at each start.")
    length = request.headers.get("content-length", "")
    if request.method != "GET" and not (length.isdecimal() and int(length) <= MAX_REQUEST_BYTES):
        return _text(413, f"A request must state its length, and be at most {MAX_REQUEST_BYTES // 2**20} MiB.")
    return None


def _text(status: int, message: str) -> Response:
    return PlainTextResponse(message.encode(errors="backslashreplace"), status)


class _Json(JSONResponse):
    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()  # in ASCII, for a file's name may be no valid Unicode


def _routes(session: Session) -> APIRouter:
    routes, turn = APIRouter(), threading.Lock()

    @contextmanager
    def alone() -> Iterator[None]:
        with turn:
            session.refresh()
            yield

    @routes.get("/")
    def page() -> Response:
        nonce = secrets.token_urlsafe()
        with alone():
            content = session.page()
        html = templates("pleura_node.review").get_template("review.html").render(content, nonce=nonce, known=KNOWN)
        headers = {"Content-Security-Policy": _POLICY.format(nonce)}
        return Response(html.encode(errors="backslashreplace"), headers=headers, media_type="text/html")

    @routes.get("/progress")
    def progress() -> Response:
        with alone():
            return _Json(session.progress())

    @routes.get("/structure")
    def new_structure(name: str) -> Response:
        name = session.filing.folder_name(name)
        return _Json({"name": name, "colour": structure(name).colour, "how": ""})

    @routes.get("/films/{film}")
    def account(film: str) -> Response:
        with alone():
            return _Json(session.account(film))

    @routes.get("/films/{film}/picture")
    def picture(film: str) -> Response:
        with alone():
            return Response(session.picture(film), media_type="image/png")

    @routes.put("/films/{film}/draft")
    def keep_draft(film: str, drawing: Drawing) -> Response:
        with alone():
            session.keep_draft(film, drawing.masks)
            return _Json({})

    @routes.post("/films/{film}/labels")
    def label(film: str, drawing: Drawing) -> Response:
        with alone():
            session.label(film, drawing.masks, drawing.patient)
            return _Json(session.account(film))

    @routes.post("/films/{film}/rejection")
    def reject(film: str) -> Response:
        with alone():
            session.reject(film)
            return _Json(session.account(film))

    @routes.post("/films/{film}/withdrawal")
    def withdraw(film: str) -> Response:
        with alone():
            session.withdraw(film)
            return _Json(session.account(film))

    @routes.get("/{name:path}")
    def output(name: str) -> Response:
        parts = name.split("/")
        is_ours = parts[0] in RESULTS_CONTENTS and not any(part.startswith(".") for part in parts)
        if not (is_ours and (session.out / name).is_file()):
            return _text(404, "These results hold no such file.")
        return FileResponse(session.out / name)

    return routes
