"""Finds the attempt whose output is asked for, and says why there is none."""

from reconciler.agent.replicas import KEPT_ATTEMPTS
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import counted
from reconciler.store.store import PastAttempt, SqliteStore


def find_attempt(store: SqliteStore, job: str, attempt: int, rank: int) -> PastAttempt:
    past = store.attempt(job, attempt)
    if past is None:
        raise ReconcilerError(f"{job} has no attempt {attempt}", "`reconciler jobs` shows each job's latest.")
    if not 0 <= rank < len(past.placements):
        raise ReconcilerError(
            f"attempt {attempt} of {job} has no replica {rank}",
            f"It has {counted(len(past.placements), 'replica')}, numbered from 0.",
        )
    return past


def check_still_kept(store: SqliteStore, past: PastAttempt) -> None:
    """For a log that its node doesn't have, which may also be one that hasn't begun."""
    if store.attempt(past.job, past.number + KEPT_ATTEMPTS):
        raise ReconcilerError(
            f"the output of attempt {past.number} of {past.job} is no longer kept",
            f"A node keeps that of a job's last {KEPT_ATTEMPTS} attempts.",
        )
