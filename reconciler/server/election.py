"""One of several replicas of `serve --kubernetes`: healthy while it waits for the lease, and gone once it loses it."""

import logging
import os
import signal
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Response

from reconciler.backends.kubernetes.access import ClusterAccess
from reconciler.backends.kubernetes.api import Api
from reconciler.backends.kubernetes.backend import KubernetesBackend
from reconciler.backends.kubernetes.lease import LeaseHeld, point_service_at
from reconciler.model.errors import ReconcilerError
from reconciler.server.auth import Refusal
from reconciler.server.bodies import answer
from reconciler.server.tls import ListenSettings, fingerprint
from reconciler.store.access import Access

_TRY_EVERY = 1.0
_log = logging.getLogger("reconciler")


class ServerReplica:
    def __init__(self, api: Api, state_dir: Path | None) -> None:
        self.backend = KubernetesBackend(api, standing=True)
        self.access = ClusterAccess(api, fingerprint, Access(state_dir) if state_dir else None)
        self._pod = os.environ.get("RECONCILER_POD", "")
        self._trouble = ""
        self._deposed = False

    def wait_to_lead(self, stack: ExitStack, listener: socket.socket, tls: ListenSettings) -> bool:
        """Enters the lease on the stack. False where a signal came first."""
        config = uvicorn.Config(
            self._waiting_app(),
            ssl_certfile=tls.cert,
            ssl_keyfile=tls.key,
            log_level="critical",
            lifespan="off",
            server_header=False,
            timeout_graceful_shutdown=1,
        )
        server, signalled = uvicorn.Server(config), threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: signalled.set())
        thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
        thread.start()
        try:
            has_led = self._take_lease(stack, signalled, f"{tls.scheme}, port {listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()
        return has_led and not signalled.is_set()

    def _take_lease(self, stack: ExitStack, signalled: threading.Event, where: str) -> bool:
        told = ""
        while not signalled.is_set():
            try:
                stack.enter_context(self.backend.lease())
            except LeaseHeld as held:
                self._trouble, news = "", f"standing by ({where}): {held.message}"
            except ReconcilerError as error:
                if not told:  # it never worked, so waiting won't help
                    raise
                self._trouble = news = error.message
            else:
                if self._pod:
                    point_service_at(self.backend.api, self._pod)
                return True
            if news != told:
                _log.info(told := news)
            signalled.wait(_TRY_EVERY)
        return False

    def _waiting_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.api_route("/healthz", methods=["GET", "HEAD"])
        async def health() -> Response:
            if self._trouble:
                return Refusal(503, "the server can't reach its lease", "Its log says why.").response()
            return answer({"status": "standby"})

        @app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "DELETE"])
        async def anything_else() -> Response:
            return Refusal(503, "this replica is not the leader", "Ask the Service, or try again.").response()

        return app

    def end_when_deposed(self, server: uvicorn.Server, stopping: threading.Event) -> None:
        while not stopping.wait(0.25):
            if not self.backend.election.is_held:
                self._deposed = server.should_exit = True
                return

    def check_not_deposed(self) -> None:
        if self._deposed:
            raise ReconcilerError("this replica has lost the lease", "Start it again, and it stands by.")
