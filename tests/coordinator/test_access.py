"""Who gets through the coordinator's port."""

import socket
import ssl
import subprocess
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest
from flwr.proto import fleet_pb2
from flwr.supercore import telemetry
from flwr.supernode import node_auth_http_interceptor
from starlette.responses import StreamingResponse

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin import sites
from pleura_coordinator.state import certificate_authority, roster
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.transport import connection_limits, flower, gateway, https
from pleura_coordinator.transport.flower import KEY_HEADER, key_header
from pleura_coordinator.transport.https import open_ports
from pleura_node.federation import connection_errors
from pleura_node.federation.enrolment import enrol
from pleura_node.federation.flower import Link
from pleura_node.federation.home import NodeHome, trusting_only
from pleura_node.federation.join import join
from pleura_shared.errors import PleuraError
from pleura_shared.identity import Invite, expiry, own_key
from pleura_shared.phantom import Scanner
from pleura_shared.protocol.messages import HEADERS, MAX_INSTRUCTION_BYTES, PROTOCOL_HEADER
from processes import free_port
from support import is_open, needs, wait_for


@pytest.fixture
def coordinator(tmp_path, monkeypatch):
    monkeypatch.setattr(flower, "POLL_SECONDS", 0.05)
    monkeypatch.setattr("pleura_node.federation.flower.RETRY_SECONDS", 0)
    home = CoordinatorHome(tmp_path / "coordinator")
    with open_ports(home, "127.0.0.1", 0):
        yield home


def invited(coordinator, site):
    return Invite.from_token(sites.invite(coordinator.root, site))


def enrolled(folder, invite):
    folder.mkdir(exist_ok=True)
    enrol(NodeHome(folder), invite)
    return NodeHome(folder)


def post(coordinator, path, certificate_of=None, key_of=None, content=b"", headers=HEADERS):
    tls = trusting_only(coordinator.address())
    if certificate_of:
        tls.load_cert_chain(certificate_of.certificate, certificate_of.key)
    if key_of:
        headers = headers | {KEY_HEADER: key_header(own_key(key_of.key).public_key())}
    return httpx.post(coordinator.address().url + path, verify=tls, headers=headers, content=content).status_code


def test_an_invite_works_once_and_only_in_time(coordinator, tmp_path, monkeypatch):
    invite = invited(coordinator, "São Paulo")
    certificate = enrolled(tmp_path / "a", invite).certificate.read_bytes()
    assert enrolled(tmp_path / "a", invite).certificate.read_bytes() == certificate  # the answer may have been lost
    with pytest.raises(PleuraError, match="used already"):
        enrolled(tmp_path / "b", invite)
    monkeypatch.setattr(roster, "INVITE_LIFETIME", timedelta(seconds=-1))
    with pytest.raises(PleuraError, match="expired"):
        enrolled(tmp_path / "b", invited(coordinator, "late"))


def test_an_invite_pins_its_coordinator(coordinator, tmp_path):
    invite, impostor = invited(coordinator, "a"), CoordinatorHome(tmp_path / "impostor")
    with (
        open_ports(impostor, "127.0.0.1", 0),
        pytest.raises(PleuraError, match="not the coordinator that made the invite"),
    ):
        misled = invite.coordinator.model_copy(update={"port": impostor.address().port})
        enrolled(tmp_path / "a", invite.model_copy(update={"coordinator": misled}))


def test_the_fleet_needs_a_members_own_certificate(coordinator, tmp_path):
    a, b = (enrolled(tmp_path / site, invited(coordinator, site)) for site in "ab")
    assert post(coordinator, "/v1/fleet/pull-messages", key_of=a) == 403
    assert post(coordinator, "/v1/fleet/pull-messages", certificate_of=b, key_of=a) == 403
    assert post(coordinator, "/v1/control/start-run", certificate_of=a, key_of=a) == 404
    assert post(coordinator, "/v1/fleet/pull-messages", certificate_of=a, key_of=a, headers={}) == 426
    assert post(coordinator, "/v1/fleet/pull-messages", certificate_of=a, key_of=a, content=b"\xff") == 400
    assert post(coordinator, "/v1/fleet/pull-messages", certificate_of=a, key_of=a) == 401  # it is not signed
    assert post(coordinator, "/enrol", content=b"x" * 10_000) == 413
    assert post(coordinator, "/enrol", content=b"{}") == 400


def test_a_revoked_node_is_shut_out_and_says_so_but_does_not_exit(coordinator, tmp_path, caplog):
    """A service manager would start it again, and the coordinator could time that."""
    node, connected = enrolled(tmp_path / "a", invited(coordinator, "a")), []
    link = Link(node, coordinator.address(), bytes)

    def revoke_after_one_poll():
        connected.append(link._node is not None)
        if len(connected) == 2:
            sites.revoke(coordinator.root, "a")
        return len(connected) == 5

    link.serve(revoke_after_one_poll)
    assert connected == [False, True, False, False, False]
    assert caplog.text.count("it has revoked this site") == 1


def test_flowers_telemetry_is_off_on_each_side_without_the_environment(coordinator, tmp_path, monkeypatch):
    node = enrolled(tmp_path / "a", invited(coordinator, "a"))
    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
    with monkeypatch.context() as patch:
        patch.setattr(telemetry, "FLWR_TELEMETRY_ENABLED", "unset")
        Link(node, coordinator.address(), bytes)
        assert telemetry.FLWR_TELEMETRY_ENABLED == "0"


def test_a_site_whose_masks_match_no_film_does_not_enrol(coordinator, tmp_path):
    data = PhantomSite(Scanner(), ("lungs",), side=128).write(tmp_path / "films", range(2))
    for number, path in enumerate(list((data / "lungs").iterdir())):
        path.rename(path.with_stem(f"case {number}"))
    token = invited(coordinator, "a").token()
    with pytest.raises(PleuraError, match="could be matched to a film"):
        join(tmp_path / "a", "a", data, token=token)
    assert not NodeHome(tmp_path / "a").has_joined
    assert list(roster.Roster(coordinator.root).read().invited) == ["a"]


@pytest.mark.parametrize("token", ["", "pleura1.abc", "ünïcode"])
def test_a_broken_token_is_explained(token):
    with pytest.raises(PleuraError, match="whole invite"):
        Invite.from_token(token)


def poll(node, address, times=1):
    link, left = Link(node, address, bytes), iter(range(times))
    link.serve(lambda: next(left, None) is None)
    return link


def test_a_revocation_outlasts_a_restart(tmp_path, caplog):
    home = CoordinatorHome(tmp_path / "coordinator")
    with open_ports(home, "127.0.0.1", 0):
        node = enrolled(tmp_path / "a", invited(home, "a"))
        sites.revoke(home.root, "a")
    with open_ports(home, "127.0.0.1", 0):
        assert not poll(node, home.address())._node
    assert "it has revoked this site" in caplog.text


def test_a_site_cannot_take_anothers_messages(coordinator, tmp_path):
    a, b = (poll(enrolled(tmp_path / site, invited(coordinator, site)), coordinator.address()) for site in "ab")
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        a._fleet.PullMessages(fleet_pb2.PullMessagesRequest(node=b._activate()))


def test_a_site_cannot_reply_as_another(coordinator, tmp_path):
    a, b = (poll(enrolled(tmp_path / site, invited(coordinator, site)), coordinator.address()) for site in "ab")
    reply = {"metadata": {"src_node_id": b._activate().node_id}}
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        a._fleet.PushMessages(fleet_pb2.PushMessagesRequest(node=a._activate(), messages_list=[reply]))


@pytest.mark.parametrize(
    "headers", [{"content-length": str(2**40)}, {}, {"content-length": "1", "content-encoding": "gzip"}]
)
def test_a_site_reads_no_response_that_is_too_long_or_could_be(coordinator, tmp_path, monkeypatch, caplog, headers):
    invite = invited(coordinator, "a")
    node = enrolled(tmp_path / "a", invite)

    async def route(*_):
        return StreamingResponse([b"x"], headers=headers)

    monkeypatch.setattr(gateway.Gateway, "_route", route)
    with pytest.raises(PleuraError, match="of at most 8192 bytes"):
        enrolled(tmp_path / "a", invite)
    assert not poll(node, coordinator.address())._node
    assert f"of at most {MAX_INSTRUCTION_BYTES} bytes" in caplog.text


@pytest.mark.parametrize("days_left", [10, -0.5])
def test_a_sites_certificate_renews_even_after_it_has_expired(coordinator, tmp_path, monkeypatch, caplog, days_left):
    with monkeypatch.context() as patch:
        patch.setattr(certificate_authority, "LIFETIME", timedelta(days_left))
        node = enrolled(tmp_path / "a", invited(coordinator, "a"))
    assert poll(node, coordinator.address())._node
    assert expiry(node.certificate.read_text()) > datetime.now(UTC) + timedelta(89)


def test_the_coordinators_certificate_renews_while_it_serves(tmp_path, monkeypatch):
    monkeypatch.setattr(https, "RENEWAL_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(certificate_authority, "LIFETIME", timedelta(1))
    with open_ports(home := CoordinatorHome(tmp_path), "127.0.0.1", 0):
        monkeypatch.setattr(certificate_authority, "LIFETIME", timedelta(90))
        address, soon = ("127.0.0.1", home.address().port), datetime.now(UTC) + timedelta(89)
        wait_for(lambda: expiry(ssl.get_server_certificate(address)) > soon, 10)


def test_a_wrong_host_clock_or_version_is_named(coordinator, tmp_path, monkeypatch, caplog):
    invite = invited(coordinator, "a")
    for change, cause in (({"host": "localhost"}, "another host name"), ({"port": free_port()}, "nothing listens")):
        with pytest.raises(PleuraError, match=cause):
            misled = invite.coordinator.model_copy(update=change)
            enrolled(tmp_path / "a", invite.model_copy(update={"coordinator": misled}))
    with pytest.raises(PleuraError, match="newer pleura"):
        Invite.from_token(invite.token().replace("pleura1.", "pleura2."))
    with monkeypatch.context() as patch, pytest.raises(PleuraError, match="upgrade the older one"):
        patch.setitem(HEADERS, PROTOCOL_HEADER, "99")
        enrolled(tmp_path / "a", invite)

    node = enrolled(tmp_path / "a", invite)
    for seconds, way in ((120, "120 s ahead of"), (-600, "600 s behind")):
        monkeypatch.setattr(node_auth_http_interceptor, "now", lambda s=seconds: datetime.now(UTC) + timedelta(0, s))
        monkeypatch.setattr(connection_errors, "time", SimpleNamespace(time=lambda s=seconds: time.time() + s))
        poll(node, coordinator.address())
        assert f"clock is about {way} the coordinator's; set both" in caplog.text


def test_an_expired_coordinator_certificate_points_at_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(certificate_authority, "LIFETIME", timedelta(-0.5))
    with open_ports(home := CoordinatorHome(tmp_path / "c"), "127.0.0.1", 0), pytest.raises(PleuraError, match="NTP"):
        enrolled(tmp_path / "a", invited(home, "a"))


def test_failed_enrolments_are_limited_but_good_ones_are_not(coordinator, tmp_path):
    for number in range(gateway.FAILURES_A_MINUTE + 1):
        member = enrolled(tmp_path / str(number), invited(coordinator, str(number)))
    answers = [post(coordinator, "/enrol", content=b"{}") for _ in range(gateway.FAILURES_A_MINUTE + 1)]
    assert answers == [400] * gateway.FAILURES_A_MINUTE + [429]
    assert poll(member, coordinator.address())._node


def test_idle_anonymous_clients_are_turned_away_and_keep_no_site_out(coordinator, tmp_path, monkeypatch):
    node = enrolled(tmp_path / "a", invited(coordinator, "a"))
    monkeypatch.setattr(connection_limits, "MAX_FROM_AN_ADDRESS", 5)
    address = "127.0.0.1", coordinator.address().port
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, timeout=10)) for _ in range(12)]
        assert [one.recv(1) for one in idle[:7]] == [b""] * 7
        assert poll(node, coordinator.address())._node
        monkeypatch.setattr(connection_limits, "ANONYMOUS_SECONDS", 0.2)
        assert stack.enter_context(socket.create_connection(address, timeout=10)).recv(1) == b""


@needs("tinyproxy")
def test_enrolment_and_training_pass_through_an_https_proxy(coordinator, tmp_path, monkeypatch):
    port, allowed = free_port(), coordinator.address().port
    settings = f'Port {port}\nListen 127.0.0.1\nConnectPort {allowed}\nLogLevel Connect\nLogFile "{tmp_path}/log"\n'
    (tmp_path / "proxy.conf").write_text(settings)
    with subprocess.Popen(["tinyproxy", "-d", "-c", tmp_path / "proxy.conf"]) as proxy:
        try:
            wait_for(lambda: is_open(port))
            monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{port}")
            monkeypatch.setenv("no_proxy", "")
            invite = invited(coordinator, "a")
            with pytest.raises(PleuraError, match="proxy refused"):
                elsewhere = invite.coordinator.model_copy(update={"port": free_port()})
                enrolled(tmp_path / "a", invite.model_copy(update={"coordinator": elsewhere}))
            assert poll(enrolled(tmp_path / "a", invite), coordinator.address())._node
        finally:
            proxy.terminate()
    assert (tmp_path / "log").read_text().count(f"CONNECT 127.0.0.1:{allowed}") >= 2
