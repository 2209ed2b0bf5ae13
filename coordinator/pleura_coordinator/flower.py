"""Flower's Fleet API inside our own server. It is the coordinator's only use of Flower's internals.

There is no SuperLink process, Control API or app bundle, so nothing can send a site code.
"""

import base64
import logging
from collections.abc import Iterable
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.app.message.message import remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLWR_IN_MEMORY_DB_NAME,
    NOOP_FEDERATION_ID,
    TaskType,
)
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, iterate_object_tree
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

from pleura_shared.identity import PublicKey, is_signed

KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER
_HEARTBEAT_SECONDS = 10


def key_header(key: PublicKey) -> str:
    """What a site with this key sends in `KEY_HEADER`."""
    return base64.b64encode(public_key_to_bytes(key)).decode()


class FleetGrid(InMemoryGrid):
    """Flower's grid, but through the object store that remote nodes read from. Its state is in memory only."""

    def __init__(self) -> None:
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        self._factory = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory())
        super().__init__(self._factory)
        self._store = self.state.object_store
        self._headers: dict[str, Message] = {}  # of replies whose content is still on its way
        self._open_run()

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.state.linkstate_factory, app.state.enable_supernode_auth = self._factory, True
        app.include_router(router)
        app.add_middleware(BaseHTTPMiddleware, dispatch=self._allow_reconnection)
        app.add_middleware(NodeAuthMiddleware)
        app.add_middleware(ProtobufTranslationMiddleware)
        app.add_middleware(BaseHTTPMiddleware, dispatch=http_error_translator)
        return app

    def node_id(self, key: PublicKey) -> int:
        """Registers the key if it is new."""
        encoded = public_key_to_bytes(key)
        if self.state.get_node_id_by_public_key(encoded) is None:
            with suppress(ValueError):  # another thread was first
                self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, encoded, _HEARTBEAT_SECONDS)
        return self.state.get_node_id_by_public_key(encoded) or 0

    def sessions(self) -> dict[int, str]:
        """When each online node connected. Call it often: it also keeps Flower's run alive."""
        if not self.state.acknowledge_task_heartbeat(TaskIdentity.task_id):
            self._open_run()  # the machine slept for a minute
        return {node.node_id: node.last_activated_at for node in self.get_nodes()}

    def send(self, node_id: int, body: bytes) -> str:
        content = RecordDict({"pleura": ConfigRecord({"body": body})})
        (ticket,) = self.push_messages([Message(content, node_id, MessageType.TRAIN)])
        return ticket

    def receive(self, ticket: str, key: PublicKey) -> bytes | None:
        """None until the reply is whole. Raises ConnectionError if it is lost, or not signed by `key`."""
        for reply in self.pull_messages([ticket]):
            record = reply.content.config_records.get("pleura", ConfigRecord()) if reply.has_content() else {}
            body, signature = record.get("body"), record.get("signature")
            if isinstance(body, bytes) and isinstance(signature, bytes) and is_signed(key, body, signature):
                return body
            raise ConnectionError
        return None

    def forget(self, ticket: str) -> None:
        self.state.delete_messages({ticket})
        self._store.delete(ticket)
        if header := self._headers.pop(ticket, None):
            self._store.delete(header.metadata.message_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        for message in messages:
            ticket = message.metadata.__dict__["_message_id"] = message.object_id
            self._store.preregister(TaskIdentity.run_id, get_object_tree(message))
            for object_id, part in get_all_nested_objects(message).items():
                self._store.put(object_id, part.deflate())
            self.state.store_message_ins(remove_content_from_message(message))
            yield ticket

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        for ticket in message_ids:
            if ticket not in self._headers:
                for header in self.state.get_message_res({ticket}, TaskIdentity.run_id):
                    self._headers[ticket] = header
            if reply := self._whole(self._headers.get(ticket)):
                yield reply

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

    async def _allow_reconnection(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Flower refuses a node that it still thinks is online, which would keep a restarted site out for 20 s."""
        if request.method == "POST" and request.url.path == "/v1/fleet/activate-node":
            self.state.deactivate_node(
                self.state.get_node_id_by_public_key(request.state.protobuf_request.public_key) or 0
            )
        return await call_next(request)
