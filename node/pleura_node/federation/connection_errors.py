"""Why the coordinator cannot be reached, in words that name the cause and the cure."""

import socket
import ssl
import time
from email.utils import parsedate_to_datetime

import httpx

from pleura_shared import __version__
from pleura_shared.protocol.messages import PROTOCOL

_NOT_YET_VALID, _EXPIRED, _WRONG_NAME, _WRONG_ADDRESS = 9, 10, 62, 64  # OpenSSL's X509_V_ERR codes
_MAX_SKEW_SECONDS = 5  # that Flower allows a signed request
_SET_CLOCKS = "set both machines' clocks by NTP"


def describe(error: BaseException) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return _describe_answer(error.response)
    if isinstance(error, httpx.ProxyError):
        return f"the proxy refused to connect ({error}); have it allow this host and port"
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return _describe_certificate(cause.verify_code)
    if isinstance(cause, socket.gaierror):
        return "the host name, or the proxy's, was not found; check DNS, HTTPS_PROXY and the coordinator's --host"
    if isinstance(cause, ConnectionRefusedError):
        return "nothing listens there; check that the coordinator is serving, and HTTPS_PROXY if it is set"
    if isinstance(error, httpx.TimeoutException):
        return "no answer came; check that the firewall lets this machine reach that port, or set HTTPS_PROXY"
    return f"the connection broke ({str(error).rstrip('.') or type(error).__name__})"


def _describe_certificate(code: int) -> str:
    if code in (_NOT_YET_VALID, _EXPIRED):
        return f"by this machine's clock, the coordinator's certificate is out of date; {_SET_CLOCKS}"
    if code in (_WRONG_NAME, _WRONG_ADDRESS):
        return "the coordinator now has another host name than in the invite; ask its operator for a new invite"
    return (
        "what answers is not the coordinator that made the invite; "
        "if a proxy inspects TLS, have it pass this host through, and otherwise ask for a new invite"
    )


def _describe_answer(response: httpx.Response) -> str:
    if response.status_code == httpx.codes.FORBIDDEN:
        return "it has revoked this site; ask its operator for a new invite, and start the node again with that"
    if response.status_code == httpx.codes.UPGRADE_REQUIRED:
        return (
            f"it runs pleura {response.text[:40]}, and this site has {__version__}, with protocol {PROTOCOL}; "
            "upgrade the older one"
        )
    if response.status_code == httpx.codes.UNAUTHORIZED and "date" in response.headers:
        ahead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp()
        if abs(ahead) > _MAX_SKEW_SECONDS:
            way = "ahead of" if ahead > 0 else "behind"
            return f"this machine's clock is about {round(abs(ahead), -1):.0f} s {way} the coordinator's; {_SET_CLOCKS}"
    return f"it answered {response.status_code} {response.reason_phrase}"
