"""The checker's reading of `cron`, `after` and windows."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim


def next_time(cron, zone, after):
    times = (each.timestamp() for each in CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(zone))))
    return next(each for each in times if each > after)


def is_open(window, zone, now):
    return next_time(window.cron, zone, now - window.duration) <= now


class Deferrals:
    """Which jobs have to wait for a time or a parent during one plan.

    `ended` are the jobs whose attempts had ended by themselves. How that is judged is read from the `later` records.
    """

    def __init__(self, desired, records, later, now, ended):
        self.jobs, self.zone, self.now = desired.jobs, desired.cluster.time_zone, now
        self.records, self.later, self.ended = records, later, ended
        self.matrices = {}
        for job in self.jobs.values():
            self.matrices.setdefault(job.matrix, []).append(job)

    def _own(self, job):
        record = self.records.get(job.id)
        return record if record and record.uid == job.uid else None

    def is_due(self, job):
        """Whether a new run of it falls due in this plan."""
        record = self._own(job)
        if not (job.cron and record and record.cron) or job.suspend:
            return False
        if record.cron.next_run is not None:
            return record.cron.schedule == f"{job.cron} {self.zone}" and record.cron.next_run <= self.now
        return job.id in self.ended and next_time(job.cron, self.zone, self.ended[job.id]) <= self.now

    def waits_for_its_time(self, job, has_finished):
        if not job.cron or self.is_due(job):
            return False
        record = self._own(job)
        if record and record.cron:
            return record.cron.next_run is not None or has_finished
        return has_finished or not self._runs_on(job)

    def _runs_on(self, job):
        attempt = (record := self._own(job)) and record.attempt
        return bool(attempt and not attempt.stop and attempt.run_hash == job.run_hash)

    def unmet(self, job, running):
        """The parents that it has to wait for. A run that has begun has none."""
        record = self._own(job)
        has_begun = record and record.is_past_parents and record.run_hash == job.run_hash
        if (has_begun or (self._runs_on(job) and job.id not in self.ended)) and not self.is_due(job):
            return []
        return [each.job for each in job.after if not self._is_met(each, record, running)]

    def _is_met(self, parent, child, running):
        jobs = [self.jobs[parent.job]] if parent.job in self.jobs else self.matrices.get(parent.job)
        if not jobs:
            return bool(child and parent.job in child.parents_met)
        good = ("succeeded",) if parent.when == "succeeded" else ("succeeded", "failed", "cancelled")
        records = ((job, self.later.get(job.id)) for job in jobs)
        return all(
            job.id not in running and record and record.run_hash == job.run_hash and record.outcome in good
            for job, record in records
        )
