"""The server's start estimates: worked out by one thread, shared by all callers, and kept out of the loop's way.

There is one answer for all listings, and one for each job that `explain` is asked about. A caller whose answer is
out of date leaves its question, waits a short while, and then makes do with the old answer or with none. The thread
works on a copy of its own, and stands still whenever the control loop has work.

It earns processor time at a fixed share of the clock, and can save up a little. Polled reads spend only the upper
half of those savings, so that somebody who types a command seldom waits behind them.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from reconciler.control.inspecting.cluster_view import after_one_step
from reconciler.control.inspecting.estimates import Estimated, Estimates, Question, still_waits, work_out
from reconciler.model.desired import DesiredState
from reconciler.model.observed import Observed

SHARE = 0.1  # of one core
MOST_SAVED = 6.0  # seconds of processor time
_ALWAYS_REUSED_FOR = 3.0
_UNCHANGED_REUSED_FOR = 30.0
_OLDEST_SHOWN = 300.0
_POLLED_WAIT, _LISTING_WAIT, _ASKED_WAIT = 0.2, 3.0, 15.0
_MOST_KEPT = 64  # of answers, and of questions
_LISTING = ""  # the subject that is no one job
_log = logging.getLogger("reconciler")


class _Task(NamedTuple):
    desired: DesiredState
    observed: Observed
    is_polled: bool
    asked_at: float
    wait_until: float

    @property
    def serial(self) -> int:
        return self.observed.records.counters.serial


class _Answer(NamedTuple):
    found: Estimated
    content_hash: str
    serial: int
    asked_at: float
    at: float

    def is_good_for(self, question: Question) -> bool:
        now, serial = time.monotonic(), question.observed.records.counters.serial
        if self.serial >= serial and self.content_hash == question.stepped.content_hash:
            return now < self.at + _UNCHANGED_REUSED_FOR
        return now < self.asked_at + _ALWAYS_REUSED_FOR and self.found.starts.keys() >= set(question.job_ids)


class EstimateWorker:
    """Its thread lives only while there are questions."""

    def __init__(self, give_way: Callable[[], None]) -> None:
        """`give_way` returns once the control loop has nothing to do."""
        self._give_way = give_way
        self._changed = threading.Condition()  # guards the fields below
        self._tasks: dict[str, _Task] = {}  # by subject, oldest first; one stays until it is answered
        self._answers: dict[str, _Answer] = {}
        self._is_working = False
        self._saved, self._saved_at = MOST_SAVED, time.monotonic()
        self.answered = 0

    def answer(self, question: Question, *, is_polled: bool) -> Estimated:
        subject = min(question.job_ids) if question.is_asked else _LISTING

        def is_answered() -> bool:
            return subject in self._answers and self._answers[subject].is_good_for(question)

        with self._changed:
            if not is_answered():
                task = self._leave(subject, question, is_polled=is_polled)
                wait = task.wait_until - time.monotonic()
                # A polled read holds the shared view meanwhile, so it never takes up a command's longer wait.
                if task.is_polled == is_polled and self._time_until_affordable(task) < wait:
                    self._changed.wait_for(lambda: is_answered() or subject not in self._tasks, wait)
            known = filter(None, map(self._answers.get, (subject, _LISTING)))  # a listing's is only rougher
            return next(
                (each.found for each in known if time.monotonic() < each.at + _OLDEST_SHOWN), Estimated({})
            )

    def _leave(self, subject: str, question: Question, *, is_polled: bool) -> _Task:
        """Callers share one wait, so that a crowd of them holds up nothing for longer than one would."""
        now, old = time.monotonic(), self._tasks.get(subject)
        wait = _POLLED_WAIT if is_polled else _ASKED_WAIT if question.is_asked else _LISTING_WAIT
        task = _Task(question.stepped.desired, question.observed, is_polled, now, now + wait)
        if old and old.is_polled == is_polled:
            task = task._replace(wait_until=old.wait_until) if task.serial > old.serial else old
        elif old and is_polled:
            task = old
        if old or len(self._tasks) < _MOST_KEPT:
            self._tasks[subject] = task
        if not self._is_working:
            self._is_working = True
            threading.Thread(target=self._work, name="estimates", daemon=True).start()
        self._changed.notify_all()
        return task

    def _savings(self) -> float:
        return min(self._saved + SHARE * (time.monotonic() - self._saved_at), MOST_SAVED)

    def _time_until_affordable(self, task: _Task) -> float:
        return max((MOST_SAVED / 2 if task.is_polled else 0) - self._savings(), 0) / SHARE

    def _next_task(self) -> tuple[str, _Task] | None:
        with self._changed:
            while self._tasks:
                subject, task = min(self._tasks.items(), key=lambda each: each[1].is_polled)
                if not (rest := self._time_until_affordable(task)):
                    return subject, task
                self._changed.wait(rest)
            self._is_working = False
            return None

    def _work(self) -> None:
        while chosen := self._next_task():
            (subject, task), began = chosen, time.thread_time()
            try:
                found = self._work_out(subject, task)
            except Exception:  # the reads are still of use without it
                _log.exception("estimating failed")
                found = Estimated({})
            with self._changed:
                now = time.monotonic()
                self._saved, self._saved_at = self._savings() - (time.thread_time() - began), now
                self._answers.pop(subject, None)
                self._answers[subject] = _Answer(
                    found, task.desired.content_hash, task.serial, task.asked_at, now
                )
                if len(self._answers) > _MOST_KEPT:
                    del self._answers[next(iter(self._answers))]
                if (later := self._tasks.pop(subject)).observed is not task.observed:
                    self._tasks[subject] = later
                self.answered += 1
                self._changed.notify_all()

    def _work_out(self, subject: str, task: _Task) -> Estimated:
        self._give_way()
        world = after_one_step(task.desired, task.observed)
        self._give_way()
        waiting = [each for each in ([subject] if subject else world.jobs) if still_waits(world, each)]
        return work_out(world, waiting, is_asked=bool(subject), pause=self._give_way)


class SharedEstimates(Estimates):
    def __init__(self, worker: EstimateWorker, *, is_polled: bool) -> None:
        self._worker, self._is_polled = worker, is_polled

    @property
    def version(self) -> int:
        return self._worker.answered

    def _answer(self, question: Question) -> Estimated:
        return self._worker.answer(question, is_polled=self._is_polled)
