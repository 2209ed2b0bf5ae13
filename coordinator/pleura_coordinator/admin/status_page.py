"""The status page. It is read-only, and served on loopback alone."""

from pathlib import Path

from jinja2 import Environment, PackageLoader
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from pleura_coordinator.admin.status import status

_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:; "
    "frame-ancestors 'none'"
)


def status_page(home: Path) -> Starlette:
    templates = Environment(loader=PackageLoader("pleura_coordinator.admin", "."), autoescape=True, trim_blocks=True)

    def page(_: Request) -> HTMLResponse:
        html = templates.get_template("status_page.html").render(status(home))
        return HTMLResponse(html, headers={"Content-Security-Policy": _POLICY})

    def script(_: Request) -> Response:
        return Response(templates.get_template("status_page.js").render(), media_type="text/javascript")

    # A web site that points its own name at 127.0.0.1 could otherwise read the page through the operator's browser.
    own_names = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=[Route("/", page), Route("/status_page.js", script)], middleware=[own_names])
