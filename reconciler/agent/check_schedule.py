"""When one node's health checks run, on every back end.

An executor runs them: an agent as processes (`agent.checks`), the Kubernetes back end as Pods. It knows a run by its
check's name, so no check overlaps itself, even across an edit. The schedule is only in memory, as the records remember
what fails. A new one ends the runs that it finds, and begins each check afresh.

A broken GPU or a dead mount can leave a process that no signal ends. Such a run counts as a failure, and no reset waits
for it, since a reboot is the cure.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from math import inf
from typing import NamedTuple, Protocol

from reconciler.agent.reset_sequence import TRIES
from reconciler.model.hook_output import kept_output
from reconciler.model.node_reports import CheckResult
from reconciler.model.policy import HealthCheck

STUCK_SECONDS = 30.0  # for a run to end once it has been told to
_AFTER_VANISHING = 2.0  # seconds until the next try


class CheckEnd(NamedTuple):
    failure: str = ""  # empty: it passed
    output: str = ""
    vanished: bool = False  # it left no exit status, and is tried again


def timed_out(check: HealthCheck, output: str = "") -> CheckEnd:
    return CheckEnd(f"timed out after {check.timeout:g}s", output)


class CheckExecutor(Protocol):
    """Runs checks on one node. No call waits for a run."""

    start_seconds: float  # how long a command may take to begin

    def present(self) -> Collection[str]:
        """The names of the checks that have a run, under way or ended."""

    def start(self, check: HealthCheck) -> CheckEnd | None:
        """Returns an end only if it can't."""

    def end_of(self, check: HealthCheck) -> CheckEnd | None: ...

    def remove(self, name: str) -> bool:
        """Stops the run, clears it away, and says whether it is gone. Safe to repeat."""


class CheckSchedule:
    """The latest result of each of one node's checks, and when it runs next."""

    def __init__(self) -> None:
        self.results: tuple[CheckResult, ...] = ()
        self.checks: tuple[HealthCheck, ...] = ()
        self.wake_at = inf  # when `match` has more to do, unless a run ends first
        self._results: dict[str, CheckResult] = {}
        self._started: dict[str, float] = {}
        self._ended: dict[str, float] = {}
        self._stopped: dict[str, float] = {}  # the runs that have yet to go
        self._vanished: Counter[str] = Counter()  # runs in a row

    @property
    def has_runs(self) -> bool:
        return bool(self._started or self._stopped)

    def holds_up_reset(self, now: float) -> bool:
        return bool(self._started) or any(now < at + STUCK_SECONDS for at in self._stopped.values())

    def match(self, checks: Sequence[HealthCheck], executor: CheckExecutor, now: float) -> None:
        if tuple(checks) != self.checks:
            self._take(tuple(checks))
        for check in checks:
            if check.name in self._started and (end := self._end_of(check, executor, now)):
                self._record(check, end, now)
        unwanted = (name for name in executor.present() if name not in self._started)
        self._stopped = {name: self._stopped.get(name, now) for name in unwanted if not executor.remove(name)}
        for check in checks:
            if check.name not in self._started and self._due(check, executor) <= now:
                self._start(check, executor, now)
        self.results = tuple(self._results[each.name] for each in checks if each.name in self._results)
        self.wake_at = min((self._due(each, executor) for each in checks), default=inf)

    def _take(self, checks: tuple[HealthCheck, ...]) -> None:
        """Forgets those that were removed or edited."""
        kept = {each.fingerprint for each in checks}
        for name in (each.name for each in self.checks if each.fingerprint not in kept):
            for by_name in (self._results, self._started, self._ended, self._vanished):
                by_name.pop(name, None)
        self.checks = checks

    def _due(self, check: HealthCheck, executor: CheckExecutor) -> float:
        """When its run is given up, or the next one begins."""
        name = check.name
        if name in self._started:
            return self._started[name] + executor.start_seconds + check.timeout + STUCK_SECONDS
        pause = min(_AFTER_VANISHING, check.interval) if 0 < self._vanished[name] < TRIES else check.interval
        return max(self._ended.get(name, -inf) + pause, self._stopped.get(name, -inf) + STUCK_SECONDS)

    def _end_of(self, check: HealthCheck, executor: CheckExecutor, now: float) -> CheckEnd | None:
        return executor.end_of(check) or (timed_out(check) if self._due(check, executor) <= now else None)

    def _start(self, check: HealthCheck, executor: CheckExecutor, now: float) -> None:
        if check.name in self._stopped:
            self._record(check, CheckEnd("hangs, and can't be killed"), now)
        elif end := executor.start(check):
            self._record(check, end, now)
        else:
            self._started[check.name] = now

    def _record(self, check: HealthCheck, end: CheckEnd, now: float) -> None:
        name = check.name
        self._started.pop(name, None)
        self._ended[name] = now
        self._vanished[name] = self._vanished[name] + 1 if end.vanished else 0
        if not 0 < self._vanished[name] < TRIES:
            output = kept_output(end.output) if end.failure else ""
            self._results[name] = CheckResult(name, check.fingerprint, end.failure, output)
