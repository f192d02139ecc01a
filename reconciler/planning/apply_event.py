"""Applies an event to the records. Every back end and every forecast uses this one function, so they agree."""

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.job_identity import drop_removed, removal_keys
from reconciler.model.jobs import project_of
from reconciler.model.records import (
    Claim,
    CronRecord,
    Hold,
    JobAttempt,
    JobRecord,
    PastUse,
    Records,
    RemovedJob,
    ShareHistory,
    Submission,
    owner_key,
)
from reconciler.model.selectors import as_texts
from reconciler.planning.apply_node_event import record_for_node
from reconciler.planning.clock_steps import shift_times

_HASHES_KEPT = 4
_ENDS_BY_ITSELF = ("timeout", "lost", "failed", "folder")
_NEWS = (
    e.RepoChanged,
    e.Received,
    e.Cancelled,
    e.Retried,
    e.RunDue,
    e.ReservationsChanged,
    e.BackOffEnded,
    e.ProbationEnded,
    e.Stranded,
    e.Adopted,
    e.Returned,
    e.NodeForgotten,
    e.OperatorUncordoned,
    e.Reopened,
)
_MAY_BE_NEWS = frozenset((*_NEWS, e.Ended, e.StopOrdered, e.Noted))


def record(records: Records, event: e.Event | e.JobEvent, now: float) -> None:
    """Applies the event in place."""
    counters = records.counters
    serial = counters.serial + 1
    if isinstance(event, e.Submitted):
        records.counters = replace(counters, serial=serial, jobs_since_mix=counters.jobs_since_mix + 1)
        records.jobs[event.job] = _submitted(records, event)
        return
    epoch = counters.epoch + (type(event) in _MAY_BE_NEWS and _opens_epoch(records, event))
    records.counters = replace(counters, serial=serial, epoch=epoch)
    if isinstance(event, e.Started):
        records.jobs[event.job] = _started(records, event, now)
        records.last_starts[project := project_of(event.job)] = serial
        if event.owner or records.owner_starts:
            records.owner_starts[owner_key(project, event.owner, event.group, event.gpus > 0)] = serial
    elif isinstance(event, e.Ended) and (attempt := records.jobs[event.job].attempt):
        records.jobs[event.job] = _ended(records.jobs[event.job], attempt, event)
    elif isinstance(event, e.JobEvent):
        _record_for_job(records, event, now)
    elif isinstance(event, e.NodeEvent):
        record_for_node(records, event, now)
    else:
        _record_for_cluster(records, event, now)


def _record_for_job(records: Records, event: e.JobEvent, now: float) -> None:
    if isinstance(event, e.Forgotten):
        _remove(records, event.job, now)
        if event.expired:
            del records.submissions[event.job]
    elif isinstance(event, e.Received):
        assert event.definition
        records.submissions[event.job] = Submission(event.definition, now)
    elif isinstance(event, e.Restored):
        _restore(records, event)
    elif not isinstance(event, e.SessionOpened):  # its job may have gone meanwhile
        records.jobs[event.job] = _changed_job(records, event, now)


def _record_for_cluster(records: Records, event: e.Event, now: float) -> None:
    counters = records.counters
    if isinstance(event, e.RepoChanged):
        records.counters = replace(records.counters, content_hash=event.content_hash)
    elif isinstance(event, e.SharesEdited):
        shares = replace(counters.shares, settings_hash=event.settings_hash, edited_in=counters.epoch)
        records.counters = replace(records.counters, shares=shares)
    elif isinstance(event, e.MixCounted):
        records.counters = replace(records.counters, mix=event.mix, jobs_since_mix=0)
    elif isinstance(event, e.ReservationsChanged):
        in_force = set(counters.reservations).union(event.began).difference(event.ended)
        records.counters = replace(records.counters, reservations=tuple(sorted(in_force)))
    elif isinstance(event, e.IdleCounted):
        kept = {serial: each for serial, each in counters.idle_counts.items() if serial not in event.ended}
        records.counters = replace(records.counters, idle_counts=kept | event.counts)
    elif isinstance(event, e.RemovalsExpired):
        _expire(records, event.before)
    elif isinstance(event, e.ClockStepped):
        shift_times(records, event.seconds)
    else:
        records.counters = replace(records.counters, shares=_changed_shares(counters.shares, event, now))


def _remove(records: Records, job_id: str, now: float) -> None:
    job = replace(records.jobs.pop(job_id), stopped_idle=False)
    if job.attempts or job.outcome:
        kept, (key, *earlier) = (
            RemovedJob(job_id, now, replace(job, claim=None, hold=None, cron=None, awaits_parents=False)),
            removal_keys(job_id, job),
        )
        records.removed_jobs[key] = kept
        for each in earlier:
            records.removed_jobs.setdefault(each, kept)
        if (oldest := records.counters.oldest_removal) is None or now < oldest:
            records.counters = replace(records.counters, oldest_removal=now)


def _restore(records: Records, event: e.Restored) -> None:
    job, counters = records.removed_jobs[event.key].record, records.counters
    drop_removed(records.removed_jobs, event.job, job)
    records.jobs[event.job] = replace(job, outcome=event.outcome)
    records.counters = replace(counters, jobs_since_mix=counters.jobs_since_mix + 1)


def _expire(records: Records, before: float) -> None:
    removed = records.removed_jobs
    for key in [key for key, each in removed.items() if each.at < before]:
        del removed[key]
    # Those whose project was deleted. They were kept for a revert.
    if orphans := records.submissions.keys() - records.jobs.keys():
        for job_id in orphans - {each.job for each in removed.values()}:
            if records.submissions[job_id].at < before:
                del records.submissions[job_id]
    oldest = min((each.at for each in removed.values()), default=None)
    records.counters = replace(records.counters, oldest_removal=oldest)


def _changed_shares(shares: ShareHistory, event: e.Event, now: float) -> ShareHistory:
    match event:
        case e.SharesCompared():
            below = shares.below_since | dict.fromkeys(event.below, now)
            for key in event.caught_up:
                del below[key]
            return replace(shares, below_since=below)
        case e.BorrowingChanged():
            borrowed = dict(shares.borrowed)
            for key, gpus in event.gpus.items():
                so_far = borrowed[key].gpu_seconds(now, event.half_life) if key in borrowed else 0.0
                borrowed[key] = PastUse(now, round(so_far, 3), gpus)
            return replace(shares, borrowed=borrowed)
        case e.WeightsUpdated():
            borrowed = {key: use for key, use in shares.borrowed.items() if use.gpus or key in event.factors}
            return replace(shares, borrowed=borrowed, weight_factors=event.factors, weighed_at=now)
        case e.PastUseForgotten():
            return replace(shares, borrowed={}, weight_factors={}, weighed_at=0.0)
    raise AssertionError(f"{event} doesn't apply to {shares}")


def _opens_epoch(records: Records, event: e.Event | e.JobEvent) -> bool:
    """Whether the event is news from outside, after which fairness is judged afresh. A plan's own effects aren't."""
    if isinstance(event, e.Ended):
        attempt = records.jobs[event.job].attempt
        return attempt is not None and attempt.stop is None
    if isinstance(event, e.StopOrdered):
        return event.reason in _ENDS_BY_ITSELF
    if isinstance(event, e.Noted):
        return event.node not in records.nodes
    return isinstance(event, _NEWS)


def _submitted(records: Records, event: e.Submitted) -> JobRecord:
    old = records.jobs.get(event.job)
    if old is None:
        return JobRecord(records.counters.serial, event.run_hash, records.counters.epoch, uid=event.uid)
    # The message stays outside, where a snapshot leaves it out.
    before_edit = replace(old, message="", attempt=None) if old.outcome else old.before_edit
    earlier = tuple(each for each in (*old.earlier_hashes, old.run_hash) if each != event.run_hash)
    return JobRecord(
        old.serial,
        event.run_hash,
        records.counters.epoch if old.outcome else old.first_seen,
        attempts=old.attempts,
        attempt=old.attempt,
        folder_on=folder_nodes(old),
        longest_run=old.longest_run,
        folder_stays=old.folder_stays,
        old_copies=old.old_copies,
        earlier_hashes=earlier[-_HASHES_KEPT:] if old.attempts else (),
        uid=old.uid,
        dropped_uid=old.dropped_uid,
        before_edit=before_edit,
        message=old.message if before_edit else "",
        ran_for=old.ran_for,
        cron=old.cron,
    )


def folder_nodes(job: JobRecord) -> tuple[str, ...]:
    """By rank, the nodes that have the job's working folder as it last left it."""
    if job.folder_on or job.refusals or not job.last_placements:
        return job.folder_on
    return tuple(each.node for each in job.last_placements)  # a record of format version 1


def _started(records: Records, event: e.Started, now: float) -> JobRecord:
    job = records.jobs[event.job]
    attempt = JobAttempt(
        records.counters.serial,
        now,
        records.counters.epoch,
        job.run_hash,
        event.terms.request,
        event.placements,
        event.grace_period,
        constraints=as_texts(event.terms.constraints),
        was_held=event.was_held,
        yields_to=event.yields_to,
        folder_from=event.folder_from,
    )
    if event.folder_left:  # its new folder doesn't grow out of the old
        job = replace(job, folder_stays="", old_copies={})
    return replace(
        job,
        attempts=event.attempt,
        attempt=attempt,
        claim=None,
        hold=None,
        exit_code=None,
        message="",
        before_edit=None,
        is_past_parents=bool(job.parents_met),
    )


def _changed_job(records: Records, event: e.JobEvent, now: float) -> JobRecord:
    job = records.jobs[event.job]
    match event:
        case e.StopOrdered() if job.attempt:
            displaced_in = records.counters.epoch if event.claimant else job.displaced_in
            stopped_at = job.attempt.stopped_at if job.attempt.stranded else now
            attempt = replace(job.attempt, stop=event.reason, stopped_at=stopped_at, stranded=False)
            return replace(job, attempt=attempt, displaced_in=displaced_in)
        case e.Edited() if job.attempt:
            attempt = replace(job.attempt, constraints=event.constraints, grace_period=event.grace_period)
            return replace(job, attempt=attempt)
        case e.Claimed():
            claim = Claim(
                records.counters.serial,
                event.placements,
                now,
                event.displacing,
                event.was_held,
                event.yields_to,
            )
            return replace(job, claim=claim, hold=None)
        case e.ClaimDropped():
            return replace(job, claim=None)
        case e.Held():
            first = job.hold or Hold(records.counters.serial, "", (), now)
            return replace(job, hold=Hold(first.serial, event.group, event.nodes, first.since))
        case e.HoldDropped():
            return replace(job, hold=None)
        case e.FolderMoved() if job.attempt:
            return _folder_moved(job, job.attempt, event)
        case e.FolderMeasured():
            return replace(job, folder_stays=event.stays)
        case e.Pinned():
            return replace(job, commit=event.commit)
        case e.EditUndone() if job.before_edit:
            kept = {name: getattr(job, name) for name in ("uid", "dropped_uid", "message", "attempt", "cron")}
            return replace(job.before_edit, **kept)
        case e.Cancelled():
            message = f"cancelled by {event.by}"
            job = replace(job, claim=None, hold=None, not_before=None, before_edit=None)
            job = replace(job, cron=None, awaits_parents=False, stopped_idle=False)
            return replace(job, outcome="cancelled", message=message, exit_code=None, ended_at=now)
        case e.Retried():
            return replace(_queued_again(job, records), probation=None, refused_by=())
        case e.Scheduled():
            cron = CronRecord(event.schedule, now, event.next_run) if event.schedule else None
            return replace(job, cron=cron)
        case e.RunDue():  # its `source` is resolved anew
            cron = CronRecord("", now, None)
            return replace(_queued_again(job, records), cron=cron, commit="", before_edit=None)
        case e.ParentsChecked():  # it joins the queue like a job that arrives now
            first_seen = records.counters.epoch if job.awaits_parents else job.first_seen
            job = replace(job, parents_met=event.met, awaits_parents=bool(event.unmet))
            return replace(job, first_seen=first_seen, is_past_parents=job.is_running)
        case e.UidChanged():
            return replace(job, uid=event.uid, dropped_uid="" if event.uid else job.uid)
        case e.Stranded() if job.attempt:
            return replace(job, attempt=replace(job.attempt, stranded=True, stopped_at=now))
        case e.Adopted() if job.attempt:
            attempt = replace(job.attempt, stranded=False, stopped_at=0.0)
            return replace(job, attempt=attempt, claim=None, hold=None, not_before=None)
        case e.ReplacementPutOff():
            return replace(job, not_before=event.until)
        case e.BackOffEnded():
            return replace(job, not_before=None)
        case e.ProbationEnded() if event.mended:
            return replace(job, probation=None, refused_by=(), not_before=None)
        case e.ProbationEnded() if job.probation:
            return replace(job, probation=replace(job.probation, until=None))
        case e.MarkedIdle() if job.attempt:
            return replace(job, attempt=replace(job.attempt, idle_for=event.seconds))
        case e.IdleMarkLifted() if job.attempt:
            return replace(job, attempt=replace(job.attempt, idle_for=0.0))
    raise AssertionError(f"{event} doesn't apply to {job}")


def _queued_again(job: JobRecord, records: Records) -> JobRecord:
    job = replace(job, outcome=None, message="", retries=0, refusals=0, is_past_parents=False)
    return replace(job, first_seen=records.counters.epoch, stopped_idle=False)


def _folder_moved(job: JobRecord, attempt: JobAttempt, event: e.FolderMoved) -> JobRecord:
    nodes = tuple(each.node for each in attempt.placements)
    copies = {} if event.missing else job.old_copies | dict.fromkeys(event.sources, attempt.serial)
    return replace(
        job,
        attempt=replace(attempt, folder_from=()),
        folder_on=nodes,
        old_copies={name: serial for name, serial in copies.items() if name not in nodes},
    )


def after_running(job: JobRecord, attempt: JobAttempt, until: float) -> tuple[tuple[str, ...], float]:
    """The job's `folder_on` and `longest_run`, once this attempt has run until then."""
    if attempt.folder_from:  # it never began
        return folder_nodes(job), job.longest_run
    nodes = tuple([each.node for each in attempt.placements])
    return nodes, max(until - attempt.started_at, job.longest_run if nodes == job.folder_on else 0.0)


def _ended(job: JobRecord, attempt: JobAttempt, event: e.Ended) -> JobRecord:
    folder_on, longest_run = folder_nodes(job), job.longest_run
    if event.how != "refused":
        folder_on, longest_run = after_running(job, attempt, min(event.at, attempt.stopped_at or event.at))
    duration = round(event.at - attempt.started_at, 1)
    outcome, ran_for, claim, hold = job.outcome, job.ran_for, job.claim, job.hold
    if event.then != "requeue" and not outcome:
        claim = hold = None
        if event.then == "finish":
            outcome, ran_for = "succeeded" if event.how == "succeeded" else "failed", duration
    return replace(
        job,
        attempt=None,
        outcome=outcome,
        ran_for=ran_for,
        claim=claim,
        hold=hold,
        folder_on=folder_on,
        old_copies=job.old_copies if folder_on == job.folder_on else {},
        longest_run=0.0 if event.then == "finish" else longest_run,
        probation=event.probation,
        refused_by=event.refused_by,
        last_placements=attempt.placements,
        last_started_at=attempt.started_at,
        last_duration=duration,
        failed_rank=event.failed_rank,
        exit_code=event.exit_code,
        message=job.message if job.outcome else event.message,
        ended_at=event.at,
        retries=event.retries,
        refusals=job.refusals + 1 if event.how in ("refused", "vanished") else 0,
        not_before=event.not_before,
        stopped_idle=attempt.stop == "idle" and event.then != "finish" and attempt.run_hash == job.run_hash,
    )
