"""Who gets through the coordinator's port."""

from datetime import timedelta

import httpx
import pytest

from pleura_coordinator import admin, roster
from pleura_coordinator.flower import KEY_HEADER, key_header
from pleura_coordinator.home import CoordinatorHome
from pleura_coordinator.server import listening
from pleura_node.enrolment import enrol
from pleura_node.flower import Link
from pleura_node.home import NodeHome, trusting_only
from pleura_shared.errors import PleuraError
from pleura_shared.identity import Invite, own_key


@pytest.fixture
def coordinator(tmp_path):
    home = CoordinatorHome(tmp_path / "coordinator")
    with listening(home, "127.0.0.1", 0):
        yield home


def invited(coordinator, site):
    return Invite.from_token(admin.invite(coordinator.root, site))


def enrolled(folder, invite):
    folder.mkdir(exist_ok=True)
    enrol(NodeHome(folder), invite)
    return NodeHome(folder)


def post(coordinator, path, certificate_of=None, key_of=None, content=b""):
    tls = trusting_only(coordinator.address())
    if certificate_of:
        tls.load_cert_chain(certificate_of.certificate, certificate_of.key)
    headers = {KEY_HEADER: key_header(own_key(key_of.key).public_key())} if key_of else {}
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
    with listening(impostor, "127.0.0.1", 0), pytest.raises(PleuraError, match="CERTIFICATE_VERIFY_FAILED"):
        misled = invite.coordinator.model_copy(update={"port": impostor.address().port})
        enrolled(tmp_path / "a", invite.model_copy(update={"coordinator": misled}))


def test_the_fleet_needs_a_members_own_certificate(coordinator, tmp_path):
    a, b = (enrolled(tmp_path / site, invited(coordinator, site)) for site in "ab")
    assert post(coordinator, "/v1/fleet/pull-messages", key_of=a) == 403
    assert post(coordinator, "/v1/fleet/pull-messages", certificate_of=b, key_of=a) == 403
    assert post(coordinator, "/v1/control/start-run", certificate_of=a, key_of=a) == 404
    assert post(coordinator, "/enrol", content=b"x" * 10_000) == 413
    assert post(coordinator, "/enrol", content=b"{}") == 400


def test_revoking_stops_a_connected_node(coordinator, tmp_path):
    node, polls = enrolled(tmp_path / "a", invited(coordinator, "a")), []

    def revoke_after_one_poll():
        if len(polls) == 1:
            admin.revoke(coordinator.root, "a")
        polls.append(None)
        return len(polls) > 5

    with pytest.raises(PleuraError, match="revoked"):
        Link(node, coordinator.address(), bytes).serve(revoke_after_one_poll)
    assert len(polls) == 2


@pytest.mark.parametrize("token", ["", "pleura1.abc", "ünïcode"])
def test_a_broken_token_is_explained(token):
    with pytest.raises(PleuraError, match="whole invite"):
        Invite.from_token(token)
