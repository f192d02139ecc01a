"""Turns events into notices: one line of text each, for the secrets that `notify` names.

A job that will run again is reported at most once an hour for each occasion, so a crash loop is no flood. Its end is
always reported. The jobs of a matrix are reported only together, once the last has finished, unless they are idle.
With `cron` that is once for each run, though one of them may have begun its next by then.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec

from reconciler.model import events as e
from reconciler.model.desired import DesiredState
from reconciler.model.jobs import Job, project_of
from reconciler.model.names import counted, first_few
from reconciler.model.notifications import NotifyRule, Occasion
from reconciler.model.records import Records
from reconciler.model.value import Value
from reconciler.model.wanted_jobs import wanted_jobs
from reconciler.reports.event_text import describe_ending
from reconciler.reports.idle_notes import describe_mark, way_back

Level = Literal["failure", "warning", "success", "info"]  # the most urgent first

TELLING_EVENTS = (
    e.Ended,
    e.StopOrdered,
    e.Stranded,
    e.Cancelled,
    e.Forgotten,
    e.Received,
    e.RepoChanged,
    e.MarkedIdle,
)
"""Only these can give a notice, or change which secrets are named."""

_REPEAT_AFTER = 3600.0
_MOST_REMEMBERED = 2000  # on Kubernetes, all that is stored must fit a ConfigMap
_LONGEST_CAUSE = 200
_DISPLACED = {
    "reclaim": "to give borrowed GPUs back",
    "priority": "for a job of higher priority",
    "drain": "by a drain of its node",
    "taint": "by a taint on its node",
}
_OUTCOMES = {"success": "succeeded", "failure": "failed", "info": "cancelled"}  # by the level of an end
# Chat services make mentions and links of these, even in plain text.
_INERT = str.maketrans("<>@[]", "\u2039\u203a\uff20()")


class Notice(Value, frozen=True):
    text: str
    level: Level


class Addressed(NamedTuple):
    project: str
    secret: str
    notice: Notice


class NoticeMemory(msgspec.Struct, rename="camel"):
    """What has to be remembered of earlier events."""

    reported_at: dict[str, float] = {}  # by job or matrix, and occasion; oldest first
    displacements: dict[str, int] = {}  # by matrix; one is here while its summary is due
    run_outcomes: dict[
        str, dict[str, str]
    ] = {}  # by matrix with `cron` and job's name, since its last summary


class NoticeWriter:
    """For the cluster at one moment."""

    def __init__(self, desired: DesiredState, records: Records, memory: NoticeMemory) -> None:
        self._projects, self._jobs = desired.projects, wanted_jobs(desired, records)
        self._records = records
        self._memory = memory

    def named_secrets(self) -> set[tuple[str, str]]:
        """With their projects. A job that has finished for good names none."""
        named = {(name, rule.secret) for name, project in self._projects.items() for rule in project.notify}
        jobs = (job for job in self._jobs.values() if job.notify and not self._is_over(job))
        return named | {(job.project, rule.secret) for job in jobs for rule in job.notify}

    def notices(self, log: Sequence[e.LoggedEvent]) -> list[Addressed]:
        """The log ends where the records do. It updates the memory."""
        found = [each for entry in log for each in self._of_event(entry)]
        reported = list(self._memory.reported_at.items())[-_MOST_REMEMBERED:]
        if log:
            self._memory.reported_at = {key: at for key, at in reported if at > log[-1].at - _REPEAT_AFTER}
        return [*found, *self._summaries()]

    def _of_event(self, entry: e.LoggedEvent) -> Iterator[Addressed]:
        event = entry.event
        if not isinstance(event, e.JobEvent) or not (told := _told(event, job := self._jobs.get(event.job))):
            return
        project, (occasions, text, level) = project_of(event.job), told
        if not (rules := self._rules(project, job)):
            return
        if "idle" in occasions:  # it needs somebody, so it waits for no summary
            is_stopped = "displacement" in occasions
            if is_stopped or self._is_news(f"{(job and job.matrix) or event.job} idle", entry.at):
                notice = Notice(f"{_named(event.job, job)}: {text}", level)
                yield from _addressed(project, rules, occasions, notice)
        elif job and job.matrix and job.restart != "always":  # services never finish, so they get no summary
            counts = self._memory.displacements
            counts[job.matrix] = counts.get(job.matrix, 0) + ("displacement" in occasions)
            if job.cron and "end" in occasions:
                ended = self._memory.run_outcomes.setdefault(job.matrix, {})
                if ended.get(job.name) != "failed":
                    ended[job.name] = _OUTCOMES[level]
                if len(ended) >= len(self._matrices[job.matrix]):
                    yield from self._summary_if_due(job.matrix)
        elif "end" in occasions or self._is_news(
            f"{(job and job.matrix) or event.job} {min(occasions)}", entry.at
        ):
            notice = Notice(f"{_named(event.job, job)}: {text}", level)
            yield from _addressed(project, rules, occasions, notice)

    def _is_news(self, key: str, at: float) -> bool:
        reported = self._memory.reported_at
        if key in reported and abs(at - reported[key]) < _REPEAT_AFTER:
            return False
        reported.pop(key, None)
        reported[key] = at
        return True

    def _summaries(self) -> Iterator[Addressed]:
        for matrix in list(self._memory.displacements):
            yield from self._summary_if_due(matrix)

    def _summary_if_due(self, matrix: str) -> Iterator[Addressed]:
        jobs, ended = self._matrices[matrix], self._memory.run_outcomes.get(matrix, {})
        outcomes = {job.name: ended.get(job.name) or self._outcome(job) for job in jobs}
        if all(outcomes.values()):
            displacements = self._memory.displacements.pop(matrix)
            self._memory.run_outcomes.pop(matrix, None)
            if jobs:  # or else it was removed
                occasions, text, level = _summary(outcomes, displacements)
                project, notice = jobs[0].project, Notice(f"{_named(matrix, jobs[0])}: {text}", level)
                yield from _addressed(project, self._rules(project, jobs[0]), occasions, notice)

    @cached_property
    def _matrices(self) -> defaultdict[str, list[Job]]:
        found = defaultdict(list)
        for job in self._jobs.values():
            if job.matrix:
                found[job.matrix].append(job)
        return found

    def _is_over(self, job: Job) -> bool:
        return bool(self._outcome(job)) and self._records.jobs[job.id].cron is None

    def _outcome(self, job: Job) -> str:
        record = self._records.jobs.get(job.id)
        return (record.outcome or "") if record and record.run_hash == job.run_hash else ""

    def _rules(self, project: str, job: Job | None) -> tuple[NotifyRule, ...]:
        of_project = self._projects[project].notify if project in self._projects else ()
        return (*of_project, *(job.notify if job else ()))


class _Told(NamedTuple):
    occasions: set[Occasion]
    text: str
    level: Level


def _told(event: e.JobEvent, job: Job | None) -> _Told | None:
    match event:
        case e.Cancelled():
            return _Told({"end"}, f"cancelled by {event.by}", "info")
        case e.MarkedIdle() if job and not event.again:
            return _Told({"idle"}, describe_mark(job, event.seconds), "warning")
        case e.StopOrdered(reason="idle"):
            text = f"stopped for a waiting job, as its GPUs were idle; {way_back(event.job)}"
            return _Told({"idle", "displacement"}, text, "warning")
        case e.StopOrdered() if event.reason in _DISPLACED:
            return _Told({"displacement"}, f"stopped {_DISPLACED[event.reason]}; it queues again", "warning")
        case e.Stranded():
            return _Told({"displacement"}, f"its node {event.node} is lost; it queues again", "warning")
        case e.Ended():
            text = describe_ending(msgspec.structs.replace(event, message=_inert(event.message)))
            if event.how == "vanished" and event.then != "finish":
                return _Told({"displacement"}, text, "warning")
            if event.how == "succeeded" and event.then == "finish":
                return _Told({"end"}, text, "success")
            if event.how in ("failed", "refused"):
                return _Told({"failure", "end"} if event.then == "finish" else {"failure"}, text, "failure")
    return None


def _summary(outcomes: Mapping[str, str], displacements: int) -> _Told:
    counts, occasions = Counter(outcomes.values()), set[Occasion](("end",))
    text = f"its {counted(len(outcomes), 'job')} finished: "
    text += ", ".join(
        f"{counts[each]:,} {each}" for each in ("succeeded", "failed", "cancelled") if counts[each]
    )
    if displacements:
        occasions.add("displacement")
        text += f", after {counted(displacements, 'displacement')}"
    if failed := [name for name, outcome in outcomes.items() if outcome == "failed"]:
        return _Told({*occasions, "failure"}, f"{text}. Failed: {first_few(failed)}", "failure")
    return _Told(occasions, text, "info" if counts["cancelled"] else "success")


def _addressed(
    project: str, rules: Iterable[NotifyRule], occasions: set[Occasion], notice: Notice
) -> Iterator[Addressed]:
    for secret in sorted({rule.secret for rule in rules if occasions.intersection(rule.events)}):
        yield Addressed(project, secret, notice)


def _named(name: str, job: Job | None) -> str:
    return f"{name} ({job.owner})" if job and job.owner else name


def _inert(text: str) -> str:
    """One short line, for text that a job or its node has had a hand in."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split()).translate(_INERT)
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."
