"""A small client for the Kubernetes API, with retries, paged lists, and failures turned into messages."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Generic, TypeVar
from urllib.parse import urlencode

import msgspec

from reconciler.backends.kubernetes.cluster_time import ClusterTime
from reconciler.backends.kubernetes.credentials import Credentials
from reconciler.backends.kubernetes.names import CONTAINER
from reconciler.backends.kubernetes.objects import ApiObject, ErrorStatus
from reconciler.model.errors import ReconcilerError
from reconciler.wire.outage import Outage

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

T = TypeVar("T", bound=ApiObject)
Query = Mapping[str, str | int]

NODES = "/api/v1/nodes"
ALL_PODS = "/api/v1/pods"
PAGE = 1000
NAMESPACE_LABELS = {"pod-security.kubernetes.io/enforce": "privileged"}  # for hooks and host paths
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
_POLICY = re.compile("host.?path|violates PodSecurity|denied (the )?request", re.IGNORECASE)
_PAUSES = (0.2, 1.0)
_HINTS = {
    401: "Log in again, and check the context.",
    403: "The roles in deploy/kubernetes/rbac.yaml have all that is needed.",
}


class ApiError(ReconcilerError):
    """The API server answered with an error status."""

    def __init__(self, what: str, code: int, body: bytes) -> None:
        try:
            status = msgspec.json.decode(body, type=ErrorStatus)
        except msgspec.DecodeError:
            status = ErrorStatus(message=body[:200].decode(errors="replace").strip())
        self.code = code
        self.reason = status.message or f"status {code}"
        self.causes = [each.message for each in status.details.causes] if status.details else []
        super().__init__(f"Kubernetes refused to {what}: {self.reason}", _HINTS.get(code, ""))

    @property
    def is_by_policy(self) -> bool:
        """By Pod Security, an admission policy or a webhook, and not for a passing cause such as a full quota."""
        return self.code in (400, 403, 422) and _POLICY.search(self.reason) is not None


@contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    """Like `contextlib.suppress`, for the API server's refusals with these status codes."""
    try:
        yield
    except ApiError as error:
        if error.code not in codes:
            raise


class _Cursor(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    token: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct, Generic[T]):
    metadata: _Cursor
    items: list[T] | None = None


class KubeApi:
    """A thread-safe client for one namespace. Our writes name the version that they change, so retries are safe."""

    def __init__(self, credentials: Credentials, namespace: str | None = None) -> None:
        self.credentials = credentials
        self.server = credentials.server
        self.now = ClusterTime()
        self.namespace = namespace or credentials.namespace
        if not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", self.namespace):
            raise ReconcilerError(
                f"{self.namespace!r} can't be a namespace", "Use up to 63 lower-case letters, digits and '-'."
            )

    def path(self, resource: str, name: str = "") -> str:
        """Of objects in our namespace."""
        group = "/apis/coordination.k8s.io/v1" if resource == "leases" else "/api/v1"
        return f"{group}/namespaces/{self.namespace}/{resource}" + (f"/{name}" if name else "")

    def get(self, path: str, kind: type[T]) -> T | None:
        with ignoring(404):
            return self.call("GET", path, kind)
        return None

    def call(self, method: str, path: str, kind: type[T], body: object = None, timeout: float = 60) -> T:
        """A PATCH is a JSON merge patch."""
        data = self.send(method, path, body, timeout=timeout)
        with self.explained():
            return msgspec.json.decode(data, type=kind)

    def pod_log(self, pod: str, query: Query) -> bytes:
        return self.send("GET", f"{self.path('pods', pod)}/log", query={"container": CONTAINER, **query})

    def refusal_to_create(self) -> ApiError | None:
        """By a dry run. It tells of our namespace without the right to read a Namespace."""
        try:
            self.send("POST", self.path("configmaps"), {"metadata": {"name": "trial"}}, {"dryRun": "All"})
        except ApiError as error:
            return error
        return None

    def lacks_namespace(self) -> bool:
        refusal = self.refusal_to_create()
        return refusal is not None and refusal.code == 404

    def metadata_of(self, resource: str, selector: str) -> list[ApiObject]:
        """Of such objects in our namespace, without fetching their contents."""
        data = self.send("GET", self.path(resource), query={"labelSelector": selector}, accept=_METADATA_ONLY)
        with self.explained():
            return msgspec.json.decode(data, type=_Page[ApiObject]).items or []

    def create(self, resource: str, kind: type[T], body: object, timeout: float = 60) -> T:
        """For what may be the first object in our namespace, which is then created too."""
        with ignoring(404):
            return self.call("POST", self.path(resource), kind, body, timeout)
        name = self.namespace
        try:
            self.send("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": NAMESPACE_LABELS}})
        except ApiError as error:
            if error.code != 409:
                raise ReconcilerError(
                    f"the cluster has no namespace {name}, and refused to create it: {error.reason}",
                    f"Have `kubectl create namespace {name}` run, or give another with --namespace.",
                ) from error
        return self.call("POST", self.path(resource), kind, body, timeout)

    def delete(self, path: str, uid: str = "", grace: int | None = None) -> None:
        """It is no error if it's gone, or if another object has taken its name."""
        options = {"preconditions": {"uid": uid} if uid else None, "gracePeriodSeconds": grace}
        with ignoring(404, 409):
            self.send("DELETE", path, options)

    def list(self, path: str, kind: type[T], query: Query) -> tuple[list[T], str]:
        """All of it, as of one moment, and that moment's version."""
        items: list[T] = []
        token, restarts = "", 0
        while True:
            try:
                data = self.send("GET", path, query={**query, "limit": PAGE, "continue": token})
            except ApiError as error:
                if error.code != 410 or restarts == 3:
                    raise
                items, token, restarts = [], "", restarts + 1
                continue
            with self.explained():
                page = msgspec.json.decode(data, type=_Page[kind])  # type: ignore[valid-type]
            items += page.items or ()
            if not (token := page.metadata.token):
                return items, page.metadata.resource_version

    def send(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        timeout: float = 60,
        accept: str = "*/*",
    ) -> bytes:
        # To an eviction, 429 and 500 are answers about disruption budgets.
        for pause in () if path.endswith("/eviction") else _PAUSES:
            try:
                return self.open(method, path, body, query, timeout, False, accept).data
            except ApiError as error:
                if error.code == 401:
                    self.credentials.renew()
                elif error.code != 429 and error.code < 500:
                    raise
            except Outage:
                pass
            time.sleep(pause)
        return self.open(method, path, body, query, timeout, False, accept).data

    def open(
        self,
        method: str,
        path: str,
        body: object,
        query: Query | None,
        timeout: float,
        stream: bool = False,
        accept: str = "*/*",
    ) -> "BaseHTTPResponse":
        import urllib3

        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = self.credentials.headers() | {
            "Content-Type": kind,
            "Accept": accept,
            "User-Agent": "gpu-reconciler",
        }
        asked_at = self.now()
        with self.explained():
            response = self.credentials.pool.request(
                method,
                self.server + path + (f"?{urlencode(query)}" if query else ""),
                body=None if body is None else msgspec.json.encode(body),
                headers=headers if stream else headers | {"Accept-Encoding": "gzip"},
                timeout=urllib3.Timeout(connect=min(timeout, 10), read=timeout),
                retries=False,
                preload_content=not stream,
            )
            if "Date" in response.headers:
                self.now.note_date(response.headers["Date"], asked_at)
            if response.status >= 300:
                raise ApiError(f"{method} {path}", response.status, response.data)
        return response

    @contextmanager
    def explained(self) -> Iterator[None]:
        import urllib3

        try:
            yield
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise Outage(
                f"can't reach Kubernetes at {self.server}: {error.__cause__ or error}",
                "Check the context and the network. Jobs keep running.",
            ) from error
        except msgspec.DecodeError as error:
            raise ReconcilerError(
                f"the answer of {self.server} is not what Kubernetes would give: {error}",
                "Check the context.",
            ) from error
