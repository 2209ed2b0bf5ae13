"""The site's side of Flower's Fleet API. It is the node's only use of Flower's internals.

A stock SuperNode would download and run the coordinator's code. This loop calls the installed `ClientApp`.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import httpx
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore import telemetry
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from pleura_node.federation.connection_errors import describe
from pleura_node.federation.enrolment import renew_if_due
from pleura_node.federation.home import NodeHome, trusting_only
from pleura_node.federation.response_limit import limit_responses
from pleura_shared.errors import PleuraError
from pleura_shared.identity import Address, PrivateKey, own_key, sign
from pleura_shared.protocol.messages import HEADERS, MAX_INSTRUCTION_BYTES
from pleura_shared.protocol.wire import signed_part

_HEARTBEAT_EVERY, _HEARTBEAT_PROMISED = 3.0, 10.0  # Flower accepts no shorter promise
RETRY_SECONDS, RENEWAL_CHECK_SECONDS = 2.0, 3600.0
_SILENCE_SECONDS = 60  # in which no byte moves; a slow link may take longer over a whole message
log = logging.getLogger(__name__)


def client_app(answer: Callable[[bytes], bytes], key: PrivateKey) -> ClientApp:
    """Flower signs only a timestamp, so each reply carries the site's signature on its own content."""
    app = ClientApp()

    @app.train()
    def train(message: Message, _: Context) -> Message:
        asked = message.content.config_records.get("pleura", ConfigRecord()).get("body")
        body = answer(asked if isinstance(asked, bytes) else b"")
        content = RecordDict({"pleura": ConfigRecord({"body": body, "signature": sign(key, signed_part(body))})})
        return Message(content, reply_to=message)

    return app


class Link:
    def __init__(self, home: NodeHome, coordinator: Address, answer: Callable[[bytes], bytes]) -> None:
        telemetry.FLWR_TELEMETRY_ENABLED = "0"  # Flower reads its variable once, as it is imported
        key, self._tls = own_key(home.key), trusting_only(coordinator)
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._fleet = FleetHttpClient(
            coordinator.url, verify=self._tls, interceptors=[signer], timeout=_SILENCE_SECONDS
        )
        self._fleet._client.follow_redirects = False
        self._fleet._client.headers.update(HEADERS)
        limit_responses(self._fleet._client, MAX_INSTRUCTION_BYTES)
        self._home, self._coordinator, self._app = home, coordinator, client_app(answer, key)
        self._public_key = public_key_to_bytes(key.public_key())
        self._node: Node | None = None
        self._next_renewal_check = 0.0
        self._stopped = threading.Event()

    def serve(self, should_stop: Callable[[], bool]) -> None:
        """Answer instructions, and reconnect after any fault of the link. The coordinator holds each poll open.

        No answer of the coordinator's ends this, not even a revocation, or it could time the node's restarts at will.
        """
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        last_fault = ""
        try:
            while not should_stop():
                try:
                    self._keep_certified()
                    self._answer_one(self._node or self._activate())
                    last_fault = ""
                except PleuraError:
                    raise
                except Exception as error:
                    self._node = None
                    if (fault := describe(error)) != last_fault:
                        log.warning("No link to %s: %s. Trying again.", self._coordinator.url, fault)
                    last_fault = fault
                    time.sleep(RETRY_SECONDS)
        finally:
            self._stopped.set()
            with suppress(httpx.HTTPError):
                if self._node:
                    self._fleet.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id))

    def _keep_certified(self) -> None:
        if self._node is None or time.monotonic() >= self._next_renewal_check:
            renew_if_due(self._home, self._coordinator)
            self._tls.load_cert_chain(self._home.certificate, self._home.key)
            self._next_renewal_check = time.monotonic() + RENEWAL_CHECK_SECONDS

    def _activate(self) -> Node:
        request = fleet_pb2.ActivateNodeRequest(public_key=self._public_key, heartbeat_interval=_HEARTBEAT_PROMISED)
        self._node = Node(node_id=self._fleet.ActivateNode(request).node_id)
        log.info("Connected to %s.", self._coordinator.url)
        return self._node

    def _send_heartbeats(self) -> None:
        while not self._stopped.wait(_HEARTBEAT_EVERY):
            with suppress(Exception):  # the main loop meets the same fault, and reports it
                if node := self._node:
                    self._fleet.SendNodeHeartbeat(
                        SendNodeHeartbeatRequest(node=node, heartbeat_interval=_HEARTBEAT_PROMISED)
                    )

    def _answer_one(self, node: Node) -> None:
        pulled = self._fleet.PullMessages(fleet_pb2.PullMessagesRequest(node=node))
        if not pulled.messages_list:
            return
        message = message_from_proto(pulled.messages_list[0])
        run = message.metadata.run_id
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 0, run, node.node_id
        self._push(self._app(message, Context(run, node.node_id, {}, RecordDict(), {})), node)

    def _push(self, reply: Message, node: Node) -> None:
        reply.metadata.__dict__["_message_id"] = secrets.token_hex(16)
        self._fleet.PushMessages(fleet_pb2.PushMessagesRequest(node=node, messages_list=[message_to_proto(reply)]))
