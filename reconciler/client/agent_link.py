"""An agent's HTTP requests to its server: the sync, and the join if the server doesn't know its credential."""

import threading
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import httpx
from msgspec.structs import replace

from reconciler.client.connection import Refused, call, check_url, connect, decoded, stream
from reconciler.client.identity import AgentFolder, NodeIdentity
from reconciler.model.errors import ReconcilerError
from reconciler.wire import join
from reconciler.wire.streams import StreamRequest, archive_of
from reconciler.wire.sync import VERSION, SyncReply, SyncRequest
from reconciler.wire.tokens import Token
from reconciler.wire.uploads import ARCHIVE_PATH

_TIMEOUT = httpx.Timeout(30, connect=5)
_UNKNOWN_TOKEN = "-"


class SyncResult(NamedTuple):
    reply: SyncReply
    own_address: str  # this end of the connection


class ServerLink:
    """An agent's connection to its server. Thread-safe. A credential is on disk before the server hears of it."""

    def __init__(self, url: str, folder: AgentFolder, identity: NodeIdentity, token: Token | None) -> None:
        self.url = str(check_url(url)).rstrip("/")
        self._folder = folder
        self._token = token
        self._joining = threading.Lock()
        credential = Token.parse(identity.credential)
        pin = (token and token.pin) or credential.pin
        self._has_new_pin = pin != credential.pin  # it is stored once it has worked
        self._use(replace(identity, credential=Token(credential.id, credential.secret, pin).text))

    def sync(self, request: SyncRequest) -> SyncResult:
        try:
            return self._sync(request)
        except Refused as refusal:
            if refusal.status != 401:
                raise
            if self._token is None:
                raise ReconcilerError(
                    f"the server doesn't accept node {self._identity.node}: {refusal.message}",
                    "Give --token one from `reconciler token create --role agent`. Its jobs are left running.",
                ) from None
            with self._joining:
                self._join(self._token)
            return self._sync(request)

    def upload_archive(self, project: str, digest: str) -> Generator[bytes, None, None]:
        """The tar of an upload that a job on this node has. It raises `Unavailable` if the tar is cut short."""
        with stream(self._client, "GET", ARCHIVE_PATH.format(project=project, digest=digest)) as response:
            yield from response.iter_bytes()

    def folder_archive(self, request: StreamRequest, on_left_out: Callable[[str], None]) -> Iterator[bytes]:
        """The tar of a job's working folder on another node. It blocks, so call it from a thread of your own.

        Ask with `StreamRequest(that_node, job, job_serial, 0, rank, ReadFolder(…))`. The server allows it only while
        the job's attempt is placed on this node. It raises `NothingThere` where that node has no such folder, an
        `Outage` where another try may succeed, and else a `ReconcilerError` that says why it can't be had.
        """
        from reconciler.client.relay import open_stream
        from reconciler.wire.relay import NODE_OPEN_PATH

        yield from archive_of(open_stream(self.url, self.credential, NODE_OPEN_PATH, request), on_left_out)

    @property
    def credential(self) -> str:
        return self._identity.credential

    def _use(self, identity: NodeIdentity) -> None:
        self._identity, self._client = identity, connect(self.url, identity.credential)

    def _sync(self, request: SyncRequest) -> SyncResult:
        with stream(self._client, "POST", join.SYNC_PATH, request, timeout=_TIMEOUT) as response:
            own_address = response.extensions["network_stream"].get_extra_info("client_addr")[0]
            response.read()
        reply = decoded(response, SyncReply, VERSION)
        with self._joining:
            if not self._identity.joined_with:  # killed between the server's write and its own
                self._remember(self._token.id if self._token else _UNKNOWN_TOKEN)
            elif self._has_new_pin:
                self._remember(self._identity.joined_with)
        return SyncResult(reply, own_address)

    def _join(self, token: Token) -> None:
        try:
            self._register(token)
        except Refused as refusal:
            # A revocation would mean nothing if the token left in a config file undid it.
            if refusal.status != 410 or token.id == self._identity.joined_with:
                raise
            self._use(self._folder.new_identity(self._identity.node, token.pin))
            self._register(token)
        self._remember(token.id)

    def _register(self, token: Token) -> None:
        credential = Token.parse(self._identity.credential)
        asked = join.JoinRequest(join.VERSION, self._identity.node, credential.id, credential.digest)
        with connect(self.url, token.text) as client:
            call(client, "POST", join.JOIN_PATH, message=asked, timeout=_TIMEOUT)

    def _remember(self, token_id: str) -> None:
        self._identity = self._folder.save(replace(self._identity, joined_with=token_id))
        self._has_new_pin = False
