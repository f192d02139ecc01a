"""The control loop of `serve`, and the way new revisions and cordons reach it.

The loop's thread is the back end's only writer. Another thread (a request, or the repo follower) queues a
function with `_write`, wakes the loop, and waits for the result. So a write never overlaps a step.

Each revision is checked once, on the thread that brings it, so that the loop goes on meanwhile. The verdict is
stored beside it. A revision that is refused leaves the last good one in force. An error in a step is logged and
shown in `status`, and the loop tries again.
"""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec.structs import replace
from prometheus_client import Histogram

from reconciler.backends.protocol import Backend
from reconciler.control.applying.guards import history_warnings
from reconciler.control.applying.idle_watch import IdleWatch
from reconciler.control.applying.loop import exceeds, rest_of, sleep, take_step, work_is_under_way
from reconciler.control.applying.world_cache import WorldCache
from reconciler.control.service import ReviewedRevision
from reconciler.control.serving.holding_back import RevisionJudge
from reconciler.control.serving.progress_log import ProgressLog
from reconciler.control.serving.revision_check import RevisionCheck
from reconciler.control.submitting.decisions import Decision, commit_decision
from reconciler.control.submitting.submit import with_placement_warning
from reconciler.model.approval import Approval
from reconciler.model.desired import AppliedRevision, LastSeenRevision
from reconciler.model.diagnostics import InvalidInput
from reconciler.model.errors import ReconcilerError
from reconciler.model.events import ClosedByChecks, LoggedEvent, Reopened
from reconciler.model.progress import IdleState, Progress
from reconciler.model.project_marks import with_marks
from reconciler.model.value import digest
from reconciler.planning.options import StepOptions
from reconciler.planning.world import World
from reconciler.repo.git import GitError
from reconciler.repo.load import LoadedRepo
from reconciler.repo.project_faults import SoundPart, sound_part
from reconciler.reports.event_text import event_views
from reconciler.wire.applying import ApplyReceipt, ProgressPage
from reconciler.wire.jobs import RunReceipt

T = TypeVar("T")

_PAUSE_AFTER_TROUBLE = 2.0
_LONGEST_WAIT_FOR_A_STEP = 1.0
_SHORTEST_POLL, _LONGEST_POLL = 0.5, 4.0  # for samples, of which none should be missed
_REST_PER_COST = 50
_STEP_BOUNDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30)
_log = logging.getLogger("reconciler")


class Controller:
    """Runs the control loop, and accepts or refuses revisions."""

    def __init__(self, backend: Backend, follows: str, on_progress: Callable[[Progress], None]) -> None:
        """The caller holds the back end's lease. `follows` names the repo that it follows, if any."""
        self._backend = backend
        self.follows = follows
        self._on_progress = on_progress
        self._writes: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._stopping = threading.Event()
        self._has_stopped = False
        self._idle = threading.Event()
        self._idle.set()
        self._retry_up_to = 0
        self._checking = threading.Lock()  # held from a revision's check until its verdict is stored
        self._worlds = WorldCache()
        self._idle_watch = IdleWatch()
        self._stepping = threading.RLock()  # guards the next two fields, since a step changes the world
        self._idle_world: World | None = None  # after a step with no events, until `progress` uses it
        self._rest: IdleState | None = None
        self._lock = threading.Lock()  # guards the fields below; taken after `_stepping`
        self._progress_log = ProgressLog()
        self.accepted = backend.accepted()
        self.attempted = backend.attempted()
        self.trouble = ""
        self.needs_approval = False
        meaning = "Time to observe, decide and commit once."
        self.step_times = Histogram("reconciler_loop_seconds", meaning, buckets=_STEP_BOUNDS, registry=None)
        self.last_step_at = 0.0
        self.failed_steps = 0
        self.refused_revisions = 0

    def run(self) -> None:
        """Until `stop`. Nothing ends it sooner: jobs need a server that keeps trying."""
        while not self._stopping.is_set():
            self._idle.clear()
            try:
                self._do_writes()
                self._step()
            except ReconcilerError as error:
                self._report_trouble(f"{error.message}. {error.hint}".strip())
            except Exception as error:
                _log.exception("the loop failed")
                self._report_trouble(f"the loop failed: {error!r}")
        self._has_stopped = True
        self._idle.set()

    def watch_idle_jobs(self) -> None:
        """Until `stop`, on a thread of its own. It wakes the loop only when there is something to record."""
        backend, pause = self._backend, _SHORTEST_POLL
        while not self._stopping.wait(pause):
            began = time.thread_time()
            try:
                if self._idle_watch.has_work and self._idle_watch.poll(backend.samples(), backend.now()):
                    backend.interrupt()
            except Exception:
                _log.exception("idle jobs weren't counted")
            pause = min(max(_REST_PER_COST * (time.thread_time() - began), _SHORTEST_POLL), _LONGEST_POLL)

    def wait_until_idle(self) -> None:
        """For other threads' work that can wait: only one thread runs Python at a time."""
        self._idle.wait()

    def stop(self) -> None:
        self._stopping.set()
        self._backend.interrupt()

    def _report_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            _log.error(trouble)
        self.trouble = trouble
        self.failed_steps += 1
        self._idle.set()
        self._stopping.wait(_PAUSE_AFTER_TROUBLE)

    def _step(self) -> None:
        backend, accepted = self._backend, self.accepted
        if accepted is None:
            self._idle.set()
            self._stopping.wait(0.05)  # a local back end has no nodes to wait on yet
            return
        options = StepOptions(self._retry_up_to, accepted.approval, back_off=True)
        with self._stepping:
            self._idle_world = self._rest = None
            began = time.monotonic()
            world, progress = take_step(backend, accepted.desired, options, self._worlds, self._idle_watch)
            self.step_times.observe(time.monotonic() - began)
            self.last_step_at, self.trouble = time.time(), ""
            if accepted.approval and not world.events and not work_is_under_way(world):
                self._review_approval(accepted, accepted.approval, world)
            with self._lock:
                self._progress_log.add(progress)
            self._idle_world = None if world.events else world
        for each in progress:
            self._on_progress(each)
        by_checks = (each for each in world.events if isinstance(each, (ClosedByChecks, Reopened)))
        for view in event_views(LoggedEvent(0, world.now, each) for each in by_checks):
            _log.info(f"{view.node}: {view.message}")
        if not world.events:
            self._idle.set()
            sleep(backend, world)

    def _review_approval(self, accepted: AppliedRevision, approval: Approval, world: World) -> None:
        """At rest. An approval ends with its plan, and can't name the jobs that will run when a window opens."""
        needs_more, awaiting = exceeds(world, approval), world.awaiting_window.keys()
        is_done = not needs_more and world.blocked.keys() <= awaiting
        unattended = approval.unattended | (approval.cordons & awaiting)
        if is_done or unattended != approval.unattended:
            left = None if is_done else replace(approval, unattended=frozenset(unattended))
            self._accept(replace(accepted, approval=left), accepted.desired.content_hash)
        self.needs_approval = needs_more

    def progress(self, cursor: int) -> ProgressPage:
        """What has been done since the cursor, and the result if the cluster is at rest."""
        if not self._stepping.acquire(timeout=_LONGEST_WAIT_FOR_A_STEP):
            return self._page(cursor, None)
        try:
            world, self._idle_world = self._idle_world, None
            if world and not work_is_under_way(world):
                rest = rest_of(world, None)
                self._rest = replace(rest, result=replace(rest.result, needs_approval=self.needs_approval))
            return self._page(cursor, self._rest)
        finally:
            self._stepping.release()

    def _page(self, cursor: int, rest: IdleState | None) -> ProgressPage:
        with self._lock:
            log = self._progress_log
            return ProgressPage(log.cursor, log.since(cursor), self._hash_in_force(), rest, self.trouble)

    def _hash_in_force(self) -> str:
        return self.accepted.desired.content_hash if self.accepted else ""

    def _write(self, write: Callable[[], T]) -> T:
        done: Future[T] = Future()
        self._writes.put((write, done))
        self._backend.interrupt()
        while not wait([done], _LONGEST_WAIT_FOR_A_STEP).done:
            if self._has_stopped:
                raise ReconcilerError("the server is stopping", "Try again once it is back.")
        return done.result()

    def _do_writes(self) -> None:
        while not self._writes.empty():
            write, done = self._writes.get()
            try:
                done.set_result(write())
            except Exception as error:
                done.set_exception(error)

    def _accept(self, accepted: AppliedRevision, replacing: str) -> None:
        accepted = with_marks(accepted, self.accepted)
        self._backend.accept(accepted, replacing)
        with self._stepping, self._lock:
            self.accepted, self.needs_approval = accepted, False
            self._idle_world = self._rest = None

    def change(self, write: Callable[[Backend], T]) -> T:
        """Runs a change of the back end, such as a cordon, between two steps."""
        return self._write(partial(write, self._backend))

    def change_jobs(self, decide: Decision[T]) -> T:
        """Commits the events of a `run`, a `cancel` or a `retry` between two steps, and keeps the planner's index."""
        return self._write(partial(self._commit, decide))

    def run_job(self, decide: Decision[RunReceipt]) -> RunReceipt:
        """As `change_jobs`. The kept index tells whether a node could take the job; none is built for that."""

        def write() -> RunReceipt:
            with self._stepping:
                return with_placement_warning(self._commit(decide), self._worlds.kept)

        return self._write(write)

    def _commit(self, decide: Decision[T]) -> T:
        with self._stepping:
            self._idle_world = self._rest = None
            return commit_decision(self._backend, decide, self._worlds)

    def apply(self, load_revision: Callable[[], ReviewedRevision]) -> ApplyReceipt:
        """For `apply --server`. It retries the resets that failed before, but none that `load_revision` starts."""
        serial = self._write(lambda: self._backend.observe().records.counters.serial if self.accepted else 0)
        reviewed = load_revision()
        with self._checking:
            reviewed = self._as_followed(reviewed) if self.follows else reviewed
            check = self._write(partial(RevisionCheck, self._backend, reviewed.loaded))
            check.check(allow_mass_removal=reviewed.allow_mass_removal)
            return self._write(partial(self._apply, reviewed, retry_up_to=serial))

    def _as_followed(self, reviewed: ReviewedRevision) -> ReviewedRevision:
        """The followed revision may be applied by hand, to retry a failure or to get it past a guard."""
        if not self.attempted or self.attempted.content_hash != reviewed.loaded.require().content_hash:
            raise ReconcilerError(
                f"the server follows {self.follows}, and this is not what that holds now",
                "Commit the change there instead.",
            )
        loaded = dataclasses.replace(reviewed.loaded, revision=self.attempted.revision)
        return reviewed._replace(loaded=loaded, replacing=self._hash_in_force(), approval=None)

    def _apply(self, reviewed: ReviewedRevision, *, retry_up_to: int) -> ApplyReceipt:
        desired, revision = reviewed.loaded.require(), reviewed.loaded.revision
        now = time.time()
        schemas = reviewed.loaded.label_schemas
        self._accept(
            AppliedRevision(desired, revision, now, reviewed.approval, (), schemas), reviewed.replacing
        )
        self._retry_up_to = max(self._retry_up_to, retry_up_to)
        self._store_verdict(LastSeenRevision(revision, now, desired.content_hash))
        return ApplyReceipt(desired.content_hash, self._progress_log.cursor)

    def take_revision(self, loaded: LoadedRepo) -> None:
        """Checks what the followed repo holds now, and accepts all of it, part of it or none."""
        part = sound_part(loaded)
        with self._checking:
            attempt = LastSeenRevision(loaded.revision, time.time(), _content_hash(part))
            if self._verdict_stands(attempt):
                return
            attempt = self._check_and_accept(part, attempt)
            before = self.attempted
            if before is None or not attempt.refusal or replace(before, at=attempt.at) != attempt:
                self._write(partial(self._store_verdict, attempt))

    def _verdict_stands(self, attempt: LastSeenRevision) -> bool:
        """A revision is checked only once, or a refused mass removal would pass later, when fewer jobs run."""
        before, accepted = self.attempted, self.accepted
        return (
            before is not None
            and bool(attempt.content_hash)
            and (before.revision, before.content_hash) == (attempt.revision, attempt.content_hash)
            # A later revision may have been accepted, and a crash may have lost its verdict.
            and (bool(before.refusal) or (accepted is not None and accepted.at == before.at))
        )

    def _check_and_accept(self, part: SoundPart, attempt: LastSeenRevision) -> LastSeenRevision:
        """Returns the attempt with its verdict."""
        check = self._write(partial(RevisionCheck, self._backend, part.loaded))
        judge = RevisionJudge(check, part)
        try:
            applied = judge.revision_to_apply(attempt.at)
        except GitError:
            raise  # no fault of the revision's, so it is tried again
        except ReconcilerError as error:
            diagnostics = error.diagnostics if isinstance(error, InvalidInput) else ()
            return replace(attempt, refusal=f"{error.message}. {error.hint}".strip(), diagnostics=diagnostics)
        self._write(partial(self._accept, applied, check.replacing))
        warnings = judge.warnings
        if check.last:
            warnings += history_warnings(check.last, applied.revision, applied.desired, followed=True)
        return replace(attempt, diagnostics=part.diagnostics, warnings=tuple(warnings))

    def _store_verdict(self, attempt: LastSeenRevision) -> None:
        self._backend.save_last_seen(attempt)
        self.attempted = attempt
        self.refused_revisions += bool(attempt.refusal)
        name = attempt.revision.describe() if attempt.revision.commit else "the repo"
        _log.info(f"{name} was refused: {attempt.refusal}" if attempt.refusal else f"{name} is applied")
        for held in self.accepted.held_back if self.accepted else ():
            _log.warning(held.notice)
        for each in attempt.diagnostics[:20]:
            place = f"{each.file}:{each.line}: " if each.file else ""
            _log.info(f"{place}{each.severity}: {each.message}")
        for warning in attempt.warnings:
            _log.warning(warning)


def _content_hash(part: SoundPart) -> str:
    """With faults it is no repo's own hash, so that `apply` can't pass off the repo without those files as this one."""
    content_hash = part.loaded.desired.content_hash if part.loaded.desired else ""
    return digest((content_hash, part.diagnostics)) if part.faults else content_hash
