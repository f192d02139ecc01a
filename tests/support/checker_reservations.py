"""The checker's reading of a Reservation: what it adds to a quota, whom it may be lent to, and what it guarantees."""

import copy
from collections import Counter
from math import inf

from tests.support.checker_fairness import shield


def outstays(cluster, job, start, reservation, is_firm):
    """Whether a job of another project couldn't be displaced when the reservation needs its GPUs."""
    if reservation.project in cluster.path(job.project):
        return False
    safe_for = inf if is_firm else cluster.desired.projects[job.project].min_runtime
    lasts = inf if job.terms.timeout is None else job.terms.timeout + job.grace_period
    return bool(safe_for) and start + min(safe_for, lasts) > max(reservation.start, cluster.now)


def may_be_kept_from(cluster, job):
    """The nodes that some reservation might close to the job. Which of them it does is the planner's choice."""
    return {
        name
        for each in cluster.reservations
        if outstays(cluster, job, cluster.now, each, not job.terms.preemptible)
        for name in cluster.matching(each)
    }


def overlent(cluster, run):
    """Why the reservations can't spare the GPUs of this run, which has just started; else empty."""
    jobs = cluster.desired.jobs
    job, path = jobs[run.job], cluster.path(run.project)
    for each in cluster.reservations:
        names = cluster.matching(each)
        if not (run.charge and any(at.node in names for at in run.placements)):
            continue
        if not outstays(cluster, job, cluster.now, each, not job.terms.preemptible):
            continue
        others = [
            other for other in cluster.reservations if other.start < each.end and each.start < other.end
        ]
        if any(other.project in path for other in others):
            continue  # they may be its own project's
        needed_at = max(each.start, cluster.now)
        together = [
            other for other in others if other.start <= needed_at and cluster.matching(other) <= names
        ]
        nodes = [
            node for node in map(cluster.nodes.get, names) if node.state == "active" and node.report.ready
        ]
        left = sum(len(node.hardware.gpus) - len(node.broken) for node in nodes)
        for other in cluster.runs.values():
            if other.job in jobs and all(
                outstays(cluster, jobs[other.job], other.started_at, one, cluster.protected(other))
                for one in together
            ):
                here = ((node, at) for node in nodes for at in other.placements if at.node == node.name)
                left -= sum(node.charge(other.request, gpu) for node, at in here for gpu in at.gpus)
        if left < sum(other.gpus for other in together):
            return f"it leaves {float(left):g} GPUs for {[other.name for other in together]}"
    return ""


def reserved_room(cluster, job):
    """Nodes on which a waiting job would fit in what its project has left of a reservation; else empty."""
    use, request = cluster.reserved_use(), job.terms.request
    closed = may_be_kept_from(cluster, job) | cluster.refusers(job)
    for each in cluster.reservations:
        if each.project not in cluster.path(job.project) or not (use.unused[each.name] and request.gpus):
            continue
        nodes = []
        for name in sorted(cluster.matching(each) - closed):
            nodes.append(node := copy.copy(cluster.nodes[name]))
            for run in map(cluster.runs.get, list(node.jobs)):
                if (
                    each.project not in cluster.path(run.project)
                    and run.job not in use.covered
                    and not shield(cluster, job.id, run)
                    and all(cluster.nodes[at.node].report.ready for at in run.placements)
                ):
                    for placement in run.placements:
                        if placement.node == name:
                            node.book(run, placement, -1)
        for group in sorted({node.group for node in nodes}):
            same = [node for node in nodes if node.group == group and node.hardware.gpus]
            dearest = max((cluster.run_on(job, [node.name]).charge for node in same), default=inf)
            if dearest * job.terms.replicas <= use.unused[each.name] and (room := cluster.fits(job, same)):
                return list(Counter(room))
    return []
