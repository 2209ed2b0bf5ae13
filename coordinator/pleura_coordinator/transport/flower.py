"""Flower's Fleet API inside our own server. It is the coordinator's only use of Flower's internals.

There is no SuperLink process, Control API or app bundle, so nothing can send a site code.
"""

import asyncio
import base64
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import HTTPException
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    ActivateNodeResponse,
    DeactivateNodeRequest,
    DeactivateNodeResponse,
    PullMessagesRequest,
    PullMessagesResponse,
    PushMessagesRequest,
    PushMessagesResponse,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest, SendNodeHeartbeatResponse
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore import telemetry
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLWR_IN_MEMORY_DB_NAME,
    NOOP_FEDERATION_ID,
    NodeStatus,
    TaskType,
)
from flwr.supercore.error import http_error_translator
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES, ProtobufTranslationMiddleware
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.superlink.servicer.fleet import fleet_handlers
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pleura_coordinator.state.roster import Member
from pleura_shared.identity import PublicKey, is_signed
from pleura_shared.protocol.wire import signed_part

KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER
POLL_SECONDS = 5  # that a site's poll is held open while there is nothing for it
_HEARTBEAT_SECONDS = 10


def key_header(key: PublicKey) -> str:
    """What a site with this key sends in `KEY_HEADER`."""
    return base64.b64encode(public_key_to_bytes(key)).decode()


class FleetGrid(InMemoryGrid):
    """Flower's grid, with routes for remote nodes. Its state is in memory only.

    A message travels whole. Through Flower's object store, an exchange would take nine requests in place of two.
    """

    def __init__(self) -> None:
        telemetry.FLWR_TELEMETRY_ENABLED = "0"  # Flower reads its variable once, as it is imported
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        self._factory = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory())
        super().__init__(self._factory)
        self._members: dict[str, tuple[int, str]] = {}  # by certificate: the node's id and its key header
        self._polls: dict[int, Callable[[], object]] = {}  # by node: a way to wake the poll that it has open
        self._arrival, self._registering = threading.Event(), threading.Lock()
        self.routes: dict[str, Callable[[Any], Awaitable[Any]]] = {
            "/v1/fleet/activate-node": self._activate,
            "/v1/fleet/deactivate-node": self._deactivate,
            "/v1/fleet/send-node-heartbeat": self._heartbeat,
            "/v1/fleet/pull-messages": self._pull,
            "/v1/fleet/push-messages": self._push,
        }
        self._open_run()

    def app(self) -> Starlette:
        """Flower's checks and handlers, without the threads and tasks that its router would use for each request."""
        endpoint = partial(http_error_translator, call_next=self._call)
        app = Starlette(routes=[Route(path, endpoint, methods=["POST"]) for path in self.routes])
        app.state.linkstate_factory = self._factory
        return app

    def node_id(self, member: Member) -> int:
        return self._registered(member)[0]

    def header_of(self, member: Member) -> str:
        return self._registered(member)[1]

    def wait(self, seconds: float) -> None:
        """Returns early when a reply has come."""
        self._arrival.wait(seconds)
        self._arrival.clear()

    def sessions(self) -> dict[int, str]:
        """When each online node connected. Call it often: it also keeps Flower's run alive."""
        if not self.state.acknowledge_task_heartbeat(TaskIdentity.task_id):
            self._open_run()  # the machine slept for a minute
        return {node.node_id: node.last_activated_at for node in self.state.get_node_info(statuses=[NodeStatus.ONLINE])}

    def send(self, node_id: int, body: bytes) -> str:
        content = RecordDict({"pleura": ConfigRecord({"body": body})})
        (message_id,) = self.push_messages([Message(content, node_id, MessageType.TRAIN)])
        if wake := self._polls.get(node_id):
            wake()
        return message_id

    def receive(self, message_id: str, key: PublicKey) -> bytes | None:
        """None until the reply has come. Raises ConnectionError if it is lost, or not signed by `key`."""
        try:
            replies = self.pull_messages([message_id])
        except KeyError as error:  # it was withdrawn when its site reconnected
            raise ConnectionError from error
        for reply in replies:
            record = reply.content.config_records.get("pleura", ConfigRecord()) if reply.has_content() else {}
            match record.get("body"), record.get("signature"):
                case bytes(body), bytes(signature) if is_signed(key, signed_part(body), signature):
                    return body
            raise ConnectionError
        return None

    def forget(self, message_id: str) -> None:
        self.state.delete_messages({message_id})

    def _registered(self, member: Member) -> tuple[int, str]:
        with self._registering:
            if member.certificate not in self._members:
                encoded = public_key_to_bytes(member.key)
                node_id = self.state.get_node_id_by_public_key(encoded) or self.state.create_node(
                    NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, encoded, _HEARTBEAT_SECONDS
                )
                self._members[member.certificate] = node_id, key_header(member.key)
            return self._members[member.certificate]

    def _open_run(self) -> None:
        run_id = self.state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        (run,) = self.state.get_run_info(run_ids=[run_id])
        assert run.primary_task_id is not None
        self.state.claim_task(run.primary_task_id)
        self.state.activate_task(run.primary_task_id)
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = run.primary_task_id, run_id, SUPERLINK_NODE_ID
        self.set_run(run)

    async def _call(self, request: Request) -> Response:
        path = request.url.path
        asked = ProtobufTranslationMiddleware._parse_request(await request.body(), PROTOBUF_REQUEST_TYPES["POST", path])
        request.state.protobuf_request = asked
        authenticate_node(request)
        answer = await self.routes[path](asked)
        return Response(answer.SerializeToString(), media_type=PROTOBUF_MEDIA_TYPE)

    async def _activate(self, asked: ActivateNodeRequest) -> ActivateNodeResponse:
        """Flower would keep a restarted site out for 20 s, thinking it still online."""
        node_id = self.state.get_node_id_by_public_key(asked.public_key) or 0
        self.state.deactivate_node(node_id)
        self._polls.pop(node_id, None)
        # Its new session will be asked afresh, and the old questions withdrawn, perhaps as it reads them.
        self.state.delete_messages(self._unread(node_id))
        return fleet_handlers.activate_node(asked, self.state)

    async def _deactivate(self, asked: DeactivateNodeRequest) -> DeactivateNodeResponse:
        return fleet_handlers.deactivate_node(asked, self.state)

    async def _heartbeat(self, asked: SendNodeHeartbeatRequest) -> SendNodeHeartbeatResponse:
        return fleet_handlers.send_node_heartbeat(asked, self.state)

    async def _pull(self, asked: PullMessagesRequest) -> PullMessagesResponse:
        if not await self._hold(asked.node.node_id):
            raise HTTPException(409)
        response = PullMessagesResponse()
        for message in self.state.get_message_ins(asked.node.node_id, limit=1):
            response.messages_list.append(message_to_proto(message))
        return response

    async def _push(self, asked: PushMessagesRequest) -> PushMessagesResponse:
        """Flower has checked who is calling. It keeps one reply to an open message, if its addressee sent it."""
        if [reply.metadata.src_node_id for reply in asked.messages_list] != [asked.node.node_id]:
            raise HTTPException(400)
        self.state.store_message_res(message_from_proto(asked.messages_list[0]))
        self._arrival.set()
        return PushMessagesResponse()

    async def _hold(self, node_id: int) -> bool:
        """Waits for a message. False if the poll is a dead process's, for a message that it took would be lost."""
        woken, loop = asyncio.Event(), asyncio.get_running_loop()
        wake = self._polls[node_id] = lambda: loop.call_soon_threadsafe(woken.set)
        if not self._unread(node_id):
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), POLL_SECONDS)
        return self._polls.get(node_id) is wake

    def _unread(self, node_id: int) -> set[str]:
        stored = [message.metadata for message in list(self.state.message_ins_store.values())]  # type: ignore[attr-defined]
        return {one.message_id for one in stored if one.dst_node_id == node_id and not one.delivered_at}
