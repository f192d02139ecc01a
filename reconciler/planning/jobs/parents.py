"""Which jobs wait for which (`after`), and how far each parent has got.

A parent is a job or a whole matrix. A matrix keeps a tally of its jobs' outcomes, and its children are looked at only
when its verdict changes, so a sweep after a sweep costs their sum and not their product.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from reconciler.model.jobs import Dependency, Job
from reconciler.model.records import Outcome, Records

Verdict = Literal["succeeded", "ended", "unfinished", "gone"]


class Parents:
    """An index of the jobs and records that it shares with the `World`."""

    def __init__(self, jobs: Mapping[str, Job], records: Records) -> None:
        self._jobs, self._records = jobs, records
        self._after: dict[str, tuple[Dependency, ...]] = {}  # by child
        self._children: defaultdict[str, set[str]] = defaultdict(set)
        self._is_counting = False  # only once there has been a child
        self._counted: dict[str, tuple[str, Outcome | None]] = {}  # by job: its matrix, and its outcome
        self._tallies: defaultdict[str, Counter[Outcome | None]] = defaultdict(Counter)

    def names(self) -> Collection[str]:
        """Those that some job names as a parent."""
        return self._children.keys()

    def take_in(self, changed: Collection[str], may_be_children: Iterable[str]) -> set[str]:
        """Call it with every job that has changed. Returns the children whose parents may have."""
        for job_id in [*may_be_children, *(self._after.keys() & changed)]:
            self._register(job_id)
        if not self._is_counting:
            if not self._children:
                return set()
            self._is_counting, changed = True, self._jobs.keys()
        before: dict[str, Verdict] = {}
        for job_id in changed:
            self._count(job_id, before)
        names = {name for name, verdict in before.items() if self._matrix_verdict(name) != verdict}
        return {
            child for name in self._children.keys() & names.union(changed) for child in self._children[name]
        }

    def _register(self, job_id: str) -> None:
        for each in self._after.pop(job_id, ()):
            self._children[each.job].discard(job_id)
            if not self._children[each.job]:
                del self._children[each.job]
        if (job := self._jobs.get(job_id)) and job.after:
            self._after[job_id] = job.after
            for each in job.after:
                self._children[each.job].add(job_id)

    def _count(self, job_id: str, before: dict[str, Verdict]) -> None:
        job, old = self._jobs.get(job_id), self._counted.pop(job_id, None)
        new = (job.matrix, self.outcome(job)) if job and job.matrix else None
        for entry, sign in ((old, -1), (new, 1)):
            if entry:
                before.setdefault(entry[0], self._matrix_verdict(entry[0]))
                self._tallies[entry[0]][entry[1]] += sign
        if new:
            self._counted[job_id] = new

    def outcome(self, job: Job) -> Outcome | None:
        """Of the job as it is now, once its processes are gone."""
        record = self._records.jobs.get(job.id)
        if record is None or record.attempt or (record.run_hash, record.uid) != (job.run_hash, job.uid):
            return None
        return record.outcome

    def tally(self, name: str) -> Counter[Outcome | None]:
        """The outcomes of a job, or of a matrix's jobs. Empty where there is no such thing."""
        if job := self._jobs.get(name):
            return Counter([self.outcome(job)])
        return +self._tallies.get(name, Counter())

    def verdict(self, name: str) -> Verdict:
        return _verdict(self.tally(name))

    def _matrix_verdict(self, name: str) -> Verdict:
        return _verdict(self._tallies[name])


def _verdict(tally: Counter[Outcome | None]) -> Verdict:
    if tally[None]:
        return "unfinished"
    if tally["failed"] or tally["cancelled"]:
        return "ended"
    return "succeeded" if tally["succeeded"] else "gone"
