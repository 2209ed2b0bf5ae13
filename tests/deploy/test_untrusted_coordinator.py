"""A real node process, against a mock coordinator on loopback that records all that it is sent."""

import json
import re
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import msgpack
import numpy as np
import pydicom
import pytest
from flwr.common.serde import message_from_proto
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

from pleura_coordinator.admin.launch import launch
from pleura_coordinator.admin.sites import invite
from pleura_coordinator.serve import do_due_work
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import latest_run
from pleura_coordinator.training.model_delivery import ModelDelivery
from pleura_coordinator.transport.gateway import Gateway
from pleura_coordinator.transport.https import open_ports
from pleura_coordinator.transport.messaging import Exchange
from pleura_node.federation import admin
from pleura_shared.identity import digest, own_key
from pleura_shared.model.dimensions import MAX_WIDTH, SIDE, Dimensions
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew
from pleura_shared.model.weights import encode, flatten
from pleura_shared.protocol.messages import Census, Code, Delivery, KeyRequest, Offer, Refusal, SeedRequest
from pleura_shared.structures import DEFAULT
from support import plan_of, round_of, save, scoring_of, wait_for

MARKER = "Zq7PLANTED"
# The node's own code, but every other film raises, and so does the first step as a whole.
FAULTY_NODE = f"""
import itertools
from pleura.cli import main
from pleura_node.federation import boundary
from pleura_node.datasets.cache import CachedFilm

def failing(function, fails):
    calls = itertools.count()
    def wrapper(*arguments):
        if fails(next(calls)):
            raise RuntimeError("{MARKER} in an exception")
        return function(*arguments)
    return wrapper

CachedFilm.load = failing(CachedFilm.load, lambda call: call > 5 and call % 2)
boundary.private_step = failing(boundary.private_step, lambda call: call == 0)
main()
"""
ALLOWED_HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent", "content-type", "content-length"}
ALLOWED_HEADERS |= {"pleura-protocol"}
ALLOWED_ROUTES = {"activate-node", "send-node-heartbeat", "pull-messages", "push-messages"}
ALLOWED_FIELDS = {
    "acceptance": {"kind", "run", "structures", "mask_key", "needs_secure_aggregation"},
    "count": {"kind", "run", "noised_patients"},
    "scores": {"kind", "run", "sums"},
    "receipt": {"kind", "run"},
    "refusal": {"kind", "code"},
    "update": {"kind", "run", "number", "noised_patients", "weights"},
}


def planted_site(source, folder):
    shutil.copytree(source, folder)
    for path in list(folder.glob("*/*")):
        path = path.rename(path.with_name(MARKER + path.name))
        if path.suffix == ".dcm":
            dataset = pydicom.dcmread(path)
            dataset.PatientName, dataset.PatientID, dataset.InstitutionName = MARKER, path.stem, MARKER
            save(dataset, path)
    (folder / "images" / f"{MARKER}-unreadable.dcm").write_text(MARKER)
    return folder


@pytest.fixture(scope="module")
def mock(tmp_path_factory, phantom_site):
    """It has conducted one honest run, before any test asks for more."""
    scratch, traffic, gateway = tmp_path_factory.mktemp("mock"), [], Gateway.__call__
    home, node_home = CoordinatorHome(scratch / "coordinator"), scratch / "node"

    async def recording(self, scope, receive, send):
        request = SimpleNamespace(path=scope["path"], headers=dict(scope["headers"]), body=b"")
        traffic.append(request)

        async def listen():
            message = await receive()
            request.body += message.get("body", b"")
            return message

        await gateway(self, scope, listen, send)

    with pytest.MonkeyPatch.context() as patch, (scratch / "log").open("w") as log:
        patch.setattr(Gateway, "__call__", recording)
        with open_ports(home, "127.0.0.1", 0) as sites:
            options = ["--site=north", f"--data={planted_site(phantom_site, scratch / MARKER)}", f"--home={node_home}"]
            options += [f"--invite={invite(home.root, 'north')}", "--budget=4.5"]
            node = subprocess.Popen([sys.executable, "-c", FAULTY_NODE, "node", "join", *options], stderr=log)
            try:
                wait_for(sites.online)
                run = threading.Thread(
                    target=launch,
                    args=(home.root, scratch / "out"),
                    kwargs={"rounds": 3, "min_sites": 1, "anyway": True},
                )
                run.start()
                wait_for(lambda: latest_run(home.root))
                do_due_work(home.root, sites, ModelDelivery(home.root, sites))
                run.join()
                yield SimpleNamespace(sites=sites, home=node_home, traffic=traffic, scratch=scratch)
            finally:
                node.kill()
                node.wait()


def ask(mock, instruction):
    with closing(Exchange(mock.sites, lambda _: instruction)) as exchange:
        wait_for(lambda: exchange.advance(["north"]) is None or exchange.replies)
        return exchange.replies["north"]


def spent(mock):
    return admin.status(mock.home)["epsilon_spent"]


def test_a_whole_runs_traffic_holds_only_the_allowed_fields(mock):
    assert (mock.scratch / "out").exists()
    assert f"{MARKER} in an exception" in (mock.scratch / "log").read_text()
    enrolment, *requests = list(mock.traffic)
    assert set(json.loads(enrolment.body)) == {"secret", "signing_request"}

    replies = []
    for request in requests:
        assert MARKER.encode() not in request.body + b"".join(request.headers.values())
        assert request.path.removeprefix("/v1/fleet/") in ALLOWED_ROUTES
        names = {name.decode() for name in request.headers} - ALLOWED_HEADERS
        assert all(re.fullmatch("flwr-(public-key|timestamp|signature).*", name) for name in names), names
        message = PROTOBUF_REQUEST_TYPES["POST", request.path].FromString(request.body)
        if request.path.endswith("push-messages"):
            (reply,) = map(message_from_proto, message.messages_list)
            assert {name: set(record) for name, record in reply.content.items()} == {"pleura": {"body", "signature"}}
            replies.append(reply.content["pleura"]["body"])

    parsed = [msgpack.unpackb(reply) for reply in replies]
    assert [reply["kind"] for reply in parsed[:7]] == ["acceptance", "refusal", *["update"] * 3, "scores", "receipt"]
    assert [set(sums) for sums in parsed[5]["sums"].values()] == [{"labelled", "gains"}] * len(DEFAULT)
    assert all(set(reply) == ALLOWED_FIELDS[reply["kind"]] for reply in parsed)
    logged = [entry.what.sha256 for entry in admin.verified_log(mock.home).entries if entry.what.event == "sent"]
    assert logged == [digest(reply) for reply in replies]


def round_on(**outside_the_limits):
    """The weights do fit the network, so only its limits can refuse it."""
    dimensions, usual = Dimensions.model_construct(**outside_the_limits), round_of(plan_of())
    network = CoDAFew(dimensions, len(usual.structures), len(usual.sites))
    return round_of(plan_of(), dimensions=dimensions, weights=encode(flatten(network.parameters())))


def changed(plan, **fields):
    return plan.model_copy(update=fields)


@pytest.mark.parametrize(
    ("instruction", "code"),
    [
        (lambda: Offer(plan=plan_of(1, epsilon=2.2)), Code.OVER_CAP),
        (lambda: round_of(plan_of(1, epsilon=2.2)), Code.OVER_CAP),
        (lambda: Offer(plan=plan_of(1, epsilon=5.0)), Code.OVER_BUDGET),
        (lambda: round_of(changed(plan_of(), noise_multiplier=0)), Code.TOO_LITTLE_NOISE),
        (
            lambda: round_of(changed(plan_of(), noise_multiplier=0.95 * plan_of().noise_multiplier)),
            Code.TOO_LITTLE_NOISE,
        ),
        (lambda: round_of(changed(plan_of(), count_noise=1)), Code.TOO_LITTLE_NOISE),
        (lambda: round_of(changed(plan_of(), gain_noise=1)), Code.TOO_LITTLE_NOISE),
        (lambda: Census(plan=changed(plan_of(), census_epsilon=0.5)), Code.TOO_LITTLE_NOISE),
        (lambda: Census(plan=plan_of()), Code.OUTSIDE_PLAN),
        (lambda: scoring_of(plan_of()), Code.OUTSIDE_PLAN),
        (lambda: round_of(plan_of(), teacher=b"no model"), Code.MALFORMED),
        (lambda: round_of(plan_of(7), teacher=b""), Code.NO_TEACHER),
        (lambda: round_of(changed(plan_of(), rounds=30)), Code.TOO_LITTLE_NOISE),
        (lambda: round_of(changed(plan_of(), sample_rate=1)), Code.TOO_LITTLE_NOISE),
        (lambda: round_of(changed(plan_of(), noise_multiplier=-5)), Code.MALFORMED),
        (lambda: round_of(plan_of(), number=4), Code.OUTSIDE_PLAN),
        (lambda: round_of(plan_of(), number=0), Code.OUTSIDE_PLAN),
        (lambda: round_of(plan_of(), sites=("east", "south")), Code.MALFORMED),
        (lambda: round_of(plan_of(), sites=("north", "north")), Code.MALFORMED),
        (lambda: round_of(plan_of(), structures=("lungs",) * len(round_of(plan_of()).structures)), Code.MALFORMED),
        (lambda: round_on(widths=(8, 8, 8, MAX_WIDTH + 8)), Code.MALFORMED),
        (lambda: round_on(side=2 * SIDE), Code.MALFORMED),
        (lambda: round_of(plan_of(), weights=b"\0" * 8), Code.MALFORMED),
        (lambda: round_of(plan_of(), weights=b"\xff" * len(round_of(plan_of()).weights)), Code.MALFORMED),
        (lambda: SeedRequest(plan=plan_of(), number=1, boxes={"south": b""}), Code.MALFORMED),
        (lambda: KeyRequest(plan=plan_of(), number=1, dropped=("south",)), Code.MALFORMED),
        (lambda: SimpleNamespace(model_dump=lambda: {"kind": "code", "run": "print(1)"}), Code.MALFORMED),
    ],
)
def test_a_bad_instruction_gains_and_costs_nothing(mock, instruction, code):
    before = spent(mock)
    assert ask(mock, instruction()) == Refusal(code=code)
    assert spent(mock) == before


def test_a_repeated_round_gets_the_same_answer_and_the_plan_cannot_change(mock):
    plan = plan_of(2)
    first, before = ask(mock, round_of(plan)), spent(mock)
    assert ask(mock, round_of(plan)) == first
    assert ask(mock, round_of(plan, weights=first.weights)) == first
    assert ask(mock, round_of(plan_of(2, rounds=6), number=5)) == Refusal(code=Code.OUTSIDE_PLAN)
    assert spent(mock) == before


def test_a_model_is_kept_only_with_the_coordinators_own_signature(mock):
    plan, kept = latest_run(mock.scratch / "coordinator").read().plan, next((mock.home / "models").iterdir())
    model = Model.load(kept)
    for forged in (model.to_bytes(), model.to_bytes(own_key(mock.scratch / "other.key")), b"junk"):
        assert ask(mock, Delivery(plan=plan, model=forged)) == Refusal(code=Code.MALFORMED)
    assert kept.read_bytes() == (mock.scratch / "out").read_bytes()


def test_weights_that_overflow_on_every_film_still_get_an_ordinary_update(mock):
    length = len(round_of(plan_of()).weights) // 4
    update = ask(mock, round_of(plan_of(3), number=1, weights=np.full(length, 1e4, "<f4").tobytes()))
    assert np.isfinite(np.frombuffer(update.weights, "<f4")).sum() == length
