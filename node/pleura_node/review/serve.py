"""`pleura review`: the folders are checked, and the page is served on loopback until it is stopped."""

import os
import secrets
import socket
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import uvicorn

from pleura_node.outputs import REVIEWS, is_results_folder, write_output
from pleura_node.results.listing import Listing
from pleura_node.review.filing import Filing
from pleura_node.review.routes import review_app
from pleura_node.review.session import Session
from pleura_shared.errors import PleuraError
from pleura_shared.locks import exclusively


def serve_review(
    out: Path, labels: Path, films: Path | None, port: int, announce: Callable[[str], None], *, browser: bool
) -> None:
    """`announce` is given the page's address, once it is ready. A `port` of 0 is any that is free."""
    if not is_results_folder(out):
        raise PleuraError(f"{out} is not a results folder. Give the --out of `pleura segment`.")
    listing = Listing.load(out)
    source = _films_folder(out, listing, films)
    for other, what in ((source, "films"), (out.resolve(), "results")):
        if labels.resolve().is_relative_to(other):
            raise PleuraError(f"{labels} would mix labels with the {what} in {other}. Choose --labels outside it.")

    with ExitStack() as held:
        held.enter_context(exclusively(out / ".review.lock", f"Another `pleura review` has {out} open."))
        listener = held.enter_context(_loopback(port))
        filing = Filing(labels)
        held.enter_context(exclusively(labels / REVIEWS / ".lock", f"Another `pleura review` is writing to {labels}."))
        token, port = secrets.token_urlsafe(32), listener.getsockname()[1]
        app = review_app(Session(out, listing, source, filing), token, port)
        address = f"http://127.0.0.1:{port}/{token}/"
        announce(address)
        if browser and _has_a_screen():
            held.callback(_open_browser(address, out).unlink, missing_ok=True)
        config = uvicorn.Config(app, log_level="error", proxy_headers=False, lifespan="off", ws="none")
        uvicorn.Server(config).run([listener])


def _films_folder(out: Path, listing: Listing, given: Path | None) -> Path:
    if listing.source is None:
        raise PleuraError(f"{out} is a listener's, and it keeps no films. Export them, and run `pleura segment`.")
    source = given or Path(listing.source)
    if not source.is_dir():
        raise PleuraError(f"The films are not in {source}. Give their folder as --films.")
    return source.resolve()


def _loopback(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise PleuraError(f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Choose another.") from None


def _has_a_screen() -> bool:
    """Without one, a browser for the terminal would take it over."""
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _open_browser(address: str, out: Path) -> Path:
    """Other users can read a process's arguments, so the browser is given a private file that leads on."""
    door = (out / REVIEWS / "open.html").absolute()
    write_output(door, f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">'.encode())
    threading.Thread(target=webbrowser.open, args=(door.as_uri(),), daemon=True).start()
    return door
