"""The checker's reading of the rules of reclaim and priority, and of "no wasted stop"."""

from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction

from tests.support.checker_cluster import MILLION


@dataclass
class Displacement:
    claimant: str
    used: Counter  # as the first victim was stopped, with room promised to earlier claimants counted
    open_nodes: set  # in service at that moment
    victims: list = field(default_factory=list)
    run: object = None  # the claimant's, once it has started


def standing(cluster, project, group, used):
    quota = cluster.quota(project, group)
    if used <= quota:
        return 0, used / quota if quota else 0
    stated = cluster.desired.projects[project].weight
    weight = (quota or 1) if stated is None else Fraction(stated, MILLION)
    return (1, (used - quota) / weight) if weight else (2, used - quota)


def parting(cluster, one, other):
    """The two projects or departments that are compared. A department's own jobs stand for themselves."""
    pairs = zip(cluster.path(one), cluster.path(other), strict=False)
    return next(((a, b) for a, b in pairs if a != b), None)


def shifted(cluster, used, gone=(), come=()):
    used = Counter(used)
    for runs, sign in ((gone, -1), (come, 1)):
        for run in runs:
            for project in cluster.path(run.project):
                used[project, run.group] += sign * run.charge
    return used


def unfair(cluster, run, victims, used):
    """Why these victims may not make way for `run`, from a use that counts them and not it; else empty."""
    after = shifted(cluster, used, victims, [run])
    rivals = {}
    for victim in victims:
        if victim.project != run.project and (pair := parting(cluster, run.project, victim.project)):
            rivals.setdefault((*pair, victim.group), []).append(victim)
    for (ours, theirs, group), taken in rivals.items():
        will_be = standing(cluster, ours, run.group, after[ours, run.group])
        left, quota = after[theirs, group], cluster.quota(theirs, group)
        before_last = left + max(victim.charge for victim in taken)  # the order that is kindest to the plan
        if before_last <= quota:
            return f"{theirs} isn't over quota"
        if standing(cluster, theirs, group, before_last) <= will_be:
            return f"{theirs} doesn't stand above {ours}"
        if left < quota and will_be[0]:
            return f"{ours} goes beyond its quota and takes {theirs} below"
    return ""


def forbidden(cluster, stop, victim, now):
    """Why this job may not be displaced by that claimant whatever the standings; else empty."""
    jobs = cluster.desired.jobs
    if victim.job not in jobs or stop.claimant not in jobs:
        return "one of the two isn't in the repo"
    if cluster.protected(victim):
        return "it isn't preemptible"
    if now - victim.started_at < cluster.desired.projects[victim.project].min_runtime:
        return "it hasn't had its minRuntime"
    if (victim.project == jobs[stop.claimant].project) != (stop.reason == "priority"):
        return "priority is within a project, and reclaim between two"
    if stop.reason == "priority" and jobs[victim.job].terms.priority >= jobs[stop.claimant].terms.priority:
        return "its priority isn't lower"
    return ""


def judge(cluster, displacement, held_nodes, claimants, awaited):
    """Yields (rule, message), once the claimant and the jobs that start beside it are running.

    A plan doesn't say when each choice was made, so it is enough that the standings allow it at one of three
    moments: at the stop, now, or with the `awaited` runs, which start on nodes that are still being reset.
    """
    run, job = cluster.runs[displacement.claimant], cluster.desired.jobs[displacement.claimant]
    victims = displacement.victims
    undone = shifted(cluster, cluster.used, [run], victims)
    views = displacement.used, undone, shifted(cluster, undone, come=awaited)
    causes = [unfair(cluster, run, victims, used) for used in views]
    if all(causes):
        yield "unfair", f"{run.job} displaces {[victim.job for victim in victims]}, but {causes[0]}"
    cluster.remove(run)
    nodes = [cluster.nodes[name] for name in displacement.open_nodes - held_nodes]
    for victim in victims:
        again = cluster.runs.get(victim.job)
        # Where it took its new room from a third job, sparing it would spare that one too.
        back = replace(victim, job=f"{victim.job}'") if again and again.job in claimants else victim
        if again and back is victim:
            cluster.remove(again)
        cluster.add(back)
        others = [each for each in victims if each is not victim]
        room = cluster.fits(job, nodes)
        if room and not any(unfair(cluster, run, others, used) for used in views):
            yield "wasted stop", f"{run.job} would fit on {room[:3]} with {victim.job} spared"
        cluster.remove(back)
        if again and back is victim:
            cluster.add(again)
    cluster.add(run)
