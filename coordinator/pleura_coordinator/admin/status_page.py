"""The status page. It is read-only, and served on loopback alone."""

from pathlib import Path

from jinja2 import Environment, PackageLoader
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

from pleura_coordinator.admin.status import status

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
}


def status_page(home: Path) -> Starlette:
    templates = Environment(loader=PackageLoader("pleura_coordinator.admin", "."), autoescape=True, trim_blocks=True)

    def page(_: Request) -> HTMLResponse:
        return HTMLResponse(templates.get_template("status_page.html").render(status(home)), headers=_HEADERS)

    # A web site that points its own name at 127.0.0.1 could otherwise read the page through the operator's browser.
    own_names = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=[Route("/", page)], middleware=[own_names])
