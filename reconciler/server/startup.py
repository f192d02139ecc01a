"""Starts a server and stops it: the back end and its lease, the control loop, the repo follower, and HTTP."""

import logging
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.backends.kubernetes.busy_totals import TotalsCopy
from reconciler.backends.kubernetes.notifier_state import ConfigMapSlot
from reconciler.backends.local import LocalBackend, default_state_dir, stored_state
from reconciler.backends.notifier_state import FileSlot
from reconciler.backends.protocol import Backend
from reconciler.control.backend_choice import KubernetesTarget
from reconciler.control.inspecting.real_use import ServedUse
from reconciler.control.notifying.notifier import Notifier, NotifierSources
from reconciler.control.serving.controller import Controller
from reconciler.control.serving.current import applied_and_records
from reconciler.control.serving.repo_follower import BranchSource, FolderSource, RepoFollower
from reconciler.control.serving.upload_collection import collect_uploads
from reconciler.control.serving.use_recorder import UseRecorder
from reconciler.model.errors import ReconcilerError
from reconciler.model.progress import Progress
from reconciler.repo.cluster_name import find_cluster_name
from reconciler.repo.mirror import BranchMirror
from reconciler.server.app import build_app
from reconciler.server.context import ServerContext
from reconciler.server.dashboard.sessions import sign_in_link
from reconciler.server.election import ServerReplica
from reconciler.server.process_tuning import collect_cycles, raise_open_files_limit, tune_interpreter
from reconciler.server.tls import listen_settings
from reconciler.store.access import AccessStore
from reconciler.store.folders import default_server_dir
from reconciler.store.use_history import UseStore
from reconciler.wire.addresses import is_loopback

_log = logging.getLogger("reconciler")


class ServerSettings(NamedTuple):
    """The flags of `serve`."""

    folder: Path | None
    git: str | None
    branch: str
    path: str
    interval: float
    local: bool
    listen: str
    tls: bool
    cert: Path | None
    key: Path | None
    webhook_secret: str
    state_dir: Path | None
    kubernetes: KubernetesTarget | None = None


def run_server(settings: ServerSettings, on_progress: Callable[[Progress], None]) -> None:
    """Until SIGINT or SIGTERM. Jobs go on."""
    replica = ServerReplica(settings.kubernetes.api(), settings.state_dir) if settings.kubernetes else None
    state_dir = replica.access.state_dir if replica else _state_dir(settings).resolve()
    stopping = threading.Event()
    host, port = _address(settings.listen)
    source: BranchSource | FolderSource | None = None
    if settings.git:
        mirror = BranchMirror(state_dir / "mirror", settings.git, settings.branch)
        source = BranchSource(mirror, settings.path)
    elif settings.folder:
        source = FolderSource(settings.folder, stopping)
    stored, access = stored_state(state_dir), replica.access if replica else AccessStore(state_dir)
    cluster = stored.cluster if stored else ""
    agents = None if settings.local or replica else AgentsBackend(state_dir, cluster)
    if agents and (warning := raise_open_files_limit()):  # not with --local, whose jobs would inherit it
        _log.warning(warning)
    shared = replica.backend if replica else agents
    backend: Backend = shared or LocalBackend(state_dir, cluster)
    with ExitStack() as stack:
        if not replica:
            stack.enter_context(backend.lease())
        listener = stack.enter_context(_bound(host, port))
        tls = listen_settings(state_dir, host, settings.cert, settings.key, settings.tls)
        if replica and not replica.wait_to_lead(stack, listener, tls):
            return
        controller = Controller(backend, source.name if source else "", on_progress)
        follower = (
            RepoFollower(source, settings.interval, controller.take_revision, stopping) if source else None
        )

        def backend_for_reads() -> Backend:
            """The local back end's writer belongs to the loop's thread, so each reader gets its own."""
            return backend.for_reads() if isinstance(backend, LocalBackend) else backend

        notifier = Notifier(
            NotifierSources(backend_for_reads, lambda: controller.change(applied_and_records), access.secret),
            ConfigMapSlot(replica.backend.api) if replica else FileSlot(state_dir),
        )
        notifier.open()
        recorder = UseRecorder(
            ServedUse(UseStore(state_dir), backend.samples),
            backend_for_reads,
            TotalsCopy.of(replica.backend.api) if replica else None,
            backend.now,
        )
        app = build_app(
            ServerContext(
                controller, follower, backend_for_reads, settings.webhook_secret, notifier, recorder
            ),
            access,
            agents,
        )
        server = tls.http_server(app)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has stopped
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        tune_interpreter()
        _thread(lambda: collect_cycles(stopping))
        loop = _thread(controller.run)
        _thread(controller.watch_idle_jobs)
        notifying = _thread(lambda: notifier.run(stopping))
        recording = _thread(
            lambda: recorder.run(stopping, lambda: not replica or replica.backend.election.is_held)
        )
        _thread(lambda: collect_uploads(controller, backend_for_reads, stopping))
        watcher = None
        if follower:
            stack.callback(follower.stop)
            _thread(follower.run)
            if isinstance(source, FolderSource):
                watcher = _thread(lambda: source.watch(state_dir, follower.wake))
        shown = f"[{host}]" if ":" in host else host
        address = f"{tls.scheme}://{shown}:{listener.getsockname()[1]}"
        _log.info(f"listening on {address}")
        if is_loopback(host):
            link = sign_in_link(access, address, with_token=sys.stdout is not None and sys.stdout.isatty())
            _log.info(f"the dashboard is at {link}")
        home = backend.target.location if replica else state_dir
        _log.info(f"the state is in {home}" + (f"; following {source.name}" if source else ""))
        if replica:
            _thread(lambda: replica.exit_on_lost_lease(server, stopping))
        try:
            server.run([listener])
        finally:
            stopping.set()
            controller.stop()
            for thread in filter(None, (loop, notifying, recording, watcher)):
                thread.join()
        if replica:
            replica.check_lease_was_kept()


def _state_dir(settings: ServerSettings) -> Path:
    """With --local and a folder, the one that `apply` uses, so that the server takes over its jobs."""
    if settings.state_dir:
        return settings.state_dir
    name = find_cluster_name(settings.folder) if settings.local and settings.folder else None
    return default_state_dir(name) if name else default_server_dir()


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16):
        raise ReconcilerError(
            f"can't listen on {text!r}", "Write it like 127.0.0.1:8640, or 0.0.0.0:8640 for all."
        )
    return host.strip("[]"), int(port)


def _bound(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise ReconcilerError(
            f"can't listen on {host}:{port}: {error}", "Choose another with --listen."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
