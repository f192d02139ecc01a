"""Leader election through a Lease.

It only decides who should write. A leader that has lost the Lease without knowing is stopped by the compare-and-swap
of the state's head. The leader stops trusting its Lease some seconds before others may take it.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from reconciler.backends.kubernetes.api import ApiError, KubeApi
from reconciler.backends.kubernetes.names import LEADER_LABEL, LEASE
from reconciler.backends.kubernetes.objects import ApiObject, Lease, seconds
from reconciler.model.errors import AnotherWriter, ReconcilerError

_DURATION = 15
_TRUSTED_FOR = 10.0  # after a renewal was sent; the rest of the duration lets our last write land
_RENEW_EVERY = 2.0


class LeaseHeld(AnotherWriter):
    def __init__(self, holder: str) -> None:
        super().__init__(
            f"{holder} holds the lease, and is the only writer",
            f"If that is `serve`, use --server or commit the change. If it died, the lease lapses in {_DURATION}s.",
        )


class LeaderElection:
    """Acquires the Lease and renews it in a thread. `on_loss` is called if it can't be kept."""

    def __init__(self, api: KubeApi, on_loss: Callable[[], None]) -> None:
        self._api = api
        self._on_loss = on_loss
        self.identity = f"{socket.gethostname()} (pid {os.getpid()}, {secrets.token_hex(3)})"
        self._path = api.path("leases", LEASE)
        self.given_up_for: ReconcilerError | None = None
        self._held_until = 0.0
        self._seen = ("", 0.0)  # the version of somebody else's lease, and since when we know it
        self._resigned = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    def check(self) -> None:
        if not self.is_held:
            raise ReconcilerError(
                "this process doesn't hold the lease, so it may not write", "Jobs keep running. Run it again."
            )

    def acquire(self, *, keeps_trying: bool) -> None:
        """A candidate that keeps trying times the holder's silence itself, and so trusts no other clock."""
        lease, began = self._api.get(self._path, Lease), time.monotonic()
        if lease and lease.spec.holder_identity and not self._has_lapsed(lease, keeps_trying):
            raise LeaseHeld(lease.spec.holder_identity)
        try:
            self._write(lease, self.identity)
        except ApiError as error:
            if error.code == 409:
                raise LeaseHeld("another process") from error
            raise
        self._held_until = began + _TRUSTED_FOR
        self._resigned.clear()
        self._thread = threading.Thread(target=self._renew, daemon=True)
        self._thread.start()

    def _has_lapsed(self, lease: Lease, keeps_trying: bool) -> bool:
        if self._seen[0] != lease.metadata.resource_version:
            self._seen = (lease.metadata.resource_version, time.monotonic())
        renewed_at = seconds(lease.spec.renew_time) or 0
        age = time.monotonic() - self._seen[1] if keeps_trying else time.time() - renewed_at
        return lease.spec.holder_identity == self.identity or age > lease.spec.lease_duration_seconds

    def give_up(self, cause: ReconcilerError | None = None) -> None:
        """For a leader that can no longer work. A server then exits, as if it had lost the Lease."""
        self.given_up_for = cause
        self._resigned.set()
        if self._thread:
            self._thread.join()
        self._held_until = 0.0

    def release(self) -> None:
        self.give_up()
        with suppress(ReconcilerError):  # then it lapses
            lease = self._api.get(self._path, Lease)
            if lease and lease.spec.holder_identity == self.identity:
                self._write(lease, "")

    def _renew(self) -> None:
        while not self._resigned.wait(_RENEW_EVERY):
            began = time.monotonic()
            with suppress(ReconcilerError):
                lease = self._api.call("GET", self._path, Lease, timeout=3)
                if lease.spec.holder_identity != self.identity:
                    self._held_until = 0.0
                elif self.is_held:
                    self._write(lease, self.identity)
                    self._held_until = began + _TRUSTED_FOR
            if not self.is_held:
                self._on_loss()
                return

    def _write(self, old: Lease | None, holder: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        body = {
            "metadata": {"name": LEASE, "resourceVersion": old.metadata.resource_version if old else ""},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": _DURATION, "renewTime": now},
        }
        if old:
            self._api.call("PUT", self._path, Lease, body, timeout=3)
        else:
            self._api.create("leases", Lease, body, timeout=3)


def point_service_at(api: KubeApi, leader: str) -> None:
    """The Service picks the leader's Pod by a label, so that the other replicas can be ready too."""
    labelled, _ = api.list(api.path("pods"), ApiObject, {"labelSelector": LEADER_LABEL})
    for name, value in [*((pod.name, None) for pod in labelled if pod.name != leader), (leader, "true")]:
        try:
            api.send("PATCH", api.path("pods", name), {"metadata": {"labels": {LEADER_LABEL: value}}})
        except ApiError as error:
            if error.code != 404 or value:
                raise
