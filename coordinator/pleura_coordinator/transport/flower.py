"""Flower's Fleet API inside our own server. It is the coordinator's only use of Flower's internals.

There is no SuperLink process, Control API or app bundle, so nothing can send a site code.
"""

import asyncio
import base64
import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.app.message.message import remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore import telemetry
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLWR_IN_MEMORY_DB_NAME,
    NOOP_FEDERATION_ID,
    TaskType,
)
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import router
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint

from pleura_coordinator.state.roster import Member
from pleura_shared.identity import PublicKey, is_signed

KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER
POLL_SECONDS = 5  # that a site's poll is held open while there is nothing for it
_HEARTBEAT_SECONDS = 10
_OBJECTS_IN_A_REPLY = 3


def key_header(key: PublicKey) -> str:
    """What a site with this key sends in `KEY_HEADER`."""
    return base64.b64encode(public_key_to_bytes(key)).decode()


class FleetGrid(InMemoryGrid):
    """Flower's grid, but through the object store that remote nodes read from. Its state is in memory only."""

    def __init__(self) -> None:
        telemetry.FLWR_TELEMETRY_ENABLED = "0"  # Flower reads its variable once, as it is imported
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        self._factory = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory())
        super().__init__(self._factory)
        self._store = self.state.object_store
        self._headers: dict[str, Message] = {}  # of replies whose content is still on its way
        self._members: dict[str, tuple[int, str]] = {}  # by certificate: the node's id and its key header
        self._polls: dict[int, Callable[[], object]] = {}  # by node: a way to wake the poll that it has open
        self._arrival, self._registering = threading.Event(), threading.Lock()
        self._open_run()

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.state.linkstate_factory, app.state.enable_supernode_auth = self._factory, True
        app.include_router(router)
        app.add_middleware(BaseHTTPMiddleware, dispatch=self._around_routes)
        app.add_middleware(NodeAuthMiddleware)
        app.add_middleware(ProtobufTranslationMiddleware)
        app.add_middleware(BaseHTTPMiddleware, dispatch=http_error_translator)
        return app

    def node_id(self, member: Member) -> int:
        return self._registered(member)[0]

    def header_of(self, member: Member) -> str:
        return self._registered(member)[1]

    def wait(self, seconds: float) -> None:
        """Returns early when part of a reply has come."""
        self._arrival.wait(seconds)
        self._arrival.clear()

    def sessions(self) -> dict[int, str]:
        """When each online node connected. Call it often: it also keeps Flower's run alive."""
        if not self.state.acknowledge_task_heartbeat(TaskIdentity.task_id):
            self._open_run()  # the machine slept for a minute
        return {node.node_id: node.last_activated_at for node in self.get_nodes()}

    def send(self, node_id: int, body: bytes) -> str:
        content = RecordDict({"pleura": ConfigRecord({"body": body})})
        with no_object_id_recompute():  # or the weights are hashed a dozen times
            (message_id,) = self.push_messages([Message(content, node_id, MessageType.TRAIN)])
        if wake := self._polls.get(node_id):
            wake()
        return message_id

    def receive(self, message_id: str, key: PublicKey) -> bytes | None:
        """None until the reply is whole. Raises ConnectionError if it is lost, or not signed by `key`."""
        for reply in self.pull_messages([message_id]):
            record = reply.content.config_records.get("pleura", ConfigRecord()) if reply.has_content() else {}
            body, signature = record.get("body"), record.get("signature")
            if isinstance(body, bytes) and isinstance(signature, bytes) and is_signed(key, body, signature):
                return body
            raise ConnectionError
        return None

    def forget(self, message_id: str) -> None:
        self.state.delete_messages({message_id})
        self._store.delete(message_id)
        if header := self._headers.pop(message_id, None):
            self._store.delete(header.metadata.message_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        for message in messages:
            message_id = message.metadata.__dict__["_message_id"] = message.object_id
            self._store.preregister(TaskIdentity.run_id, get_object_tree(message))
            for object_id, part in get_all_nested_objects(message).items():
                self._store.put(object_id, part.deflate())
            self.state.store_message_ins(remove_content_from_message(message))
            yield message_id

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        for message_id in message_ids:
            if message_id not in self._headers:
                try:
                    for header in self.state.get_message_res({message_id}, TaskIdentity.run_id):
                        self._headers[message_id] = header
                except KeyError as error:  # it was withdrawn when its site reconnected
                    raise ConnectionError from error
            if reply := self._whole(self._headers.get(message_id)):
                yield reply

    def _registered(self, member: Member) -> tuple[int, str]:
        with self._registering:
            if member.certificate not in self._members:
                encoded = public_key_to_bytes(member.key)
                node_id = self.state.get_node_id_by_public_key(encoded) or self.state.create_node(
                    NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, encoded, _HEARTBEAT_SECONDS
                )
                self._members[member.certificate] = node_id, key_header(member.key)
            return self._members[member.certificate]

    def _whole(self, header: Message | None) -> Message | None:
        if header is None or header.has_error():
            return header
        reply_id = header.metadata.message_id
        try:
            parts = iterate_object_tree(self._store.get_object_tree(reply_id))
            contents = {part.object_id: self._store.get(part.object_id) or b"" for part in parts}
            reply = inflate_object_from_contents(reply_id, contents) if all(contents.values()) else None
        except Exception as error:  # a site sent these bytes
            raise ConnectionError from error
        if not isinstance(reply, Message | None):
            raise ConnectionError
        return reply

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

    async def _around_routes(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Runs after Flower has checked who is calling."""
        route, asked = request.url.path.rpartition("/")[2], getattr(request.state, "protobuf_request", None)
        if asked is None:
            return Response(status_code=404)
        if route == "activate-node":  # Flower would keep a restarted site out for 20 s, thinking it still online
            node_id = self.state.get_node_id_by_public_key(asked.public_key) or 0
            self.state.deactivate_node(node_id)
            self._polls.pop(node_id, None)
            # Its new session will be asked afresh, and the old questions withdrawn, perhaps as it reads them.
            self.state.delete_messages(self._unread(node_id))
        elif route == "pull-messages" and not await self._hold(asked.node.node_id):
            return Response(status_code=409)
        elif route == "push-messages":
            parts = sum(len(list(iterate_object_tree(tree))) for tree in asked.message_object_trees)
            if parts > _OBJECTS_IN_A_REPLY:  # each could be as large as a body may be
                return Response(status_code=413)
        response = await call_next(request)
        if route == "push-object":
            self._arrival.set()
        return response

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
