"""The checker's reading of who may displace whom, of "no wasted stop", and of "quota at once"."""

import copy
from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import combinations

from tests.support.checker_cluster import MILLION

SETTLING_TIME = 60
DRIFT_TOLERATED = 2
_MOST_TRIED = 8  # jobs whose every subset is tried


@dataclass
class Displacement:
    claimant: str
    views: list  # the use as the first victim was stopped, with room promised to earlier claimants counted
    open_nodes: set  # in service at that moment
    by_reservation: bool  # as it was at that moment
    victims: list = field(default_factory=list)
    cleared: dict = field(default_factory=dict)  # copies of the victims' nodes, as the last one left them
    run: object = None  # the claimant's, once it has started


def subsets(items):
    return (each for size in range(len(items) + 1) for each in combinations(items, size))


def standing(cluster, project, group, used, factors):
    quota = cluster.quota(project, group)
    if used <= quota:
        return 0, used / quota if quota else 0
    stated = cluster.desired.projects[project].weight
    weight = (cluster.stated_quota(project, group) or 1) if stated is None else Fraction(stated, MILLION)
    weight *= Fraction(str(factors.get(f"{group}/{project}", 1)))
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


def is_within_quota(cluster, run, rival, after):
    """Where the run's project is compared with the rival, or below that by a quota that is honoured.

    `after` is a use that counts the run.
    """
    path = cluster.path(run.project)
    ours = (parting(cluster, run.project, rival) or [run.project])[0]
    for name in path[path.index(ours) :]:
        if after[name, run.group] <= cluster.quota(name, run.group) > 0:
            return True
        if cluster.is_oversubscribed(name, run.group):
            break
    return False


def _over_quota_at(cluster, ours, theirs):
    """The levels at which a victim must be borrowing. Quotas that a department can't honour protect nobody."""
    if not (pair := parting(cluster, ours, theirs)):
        return []
    path = cluster.path(theirs)
    below = path[path.index(pair[1]) + 1 :]
    return [(pair[1], None), *((name, cluster.desired.projects[name].parent) for name in below)]


def not_borrowed(cluster, run, victims, used, after):
    """Why the quotas protect the GPUs of these victims from `run`; else empty."""
    taken = {}
    for victim in victims:
        for name, department in _over_quota_at(cluster, run.project, victim.project):
            if not (department and cluster.is_oversubscribed(department, victim.group)):
                taken.setdefault((name, victim.group), []).append(victim)
    for key, gone in taken.items():
        left, quota = used[key] - sum(each.charge for each in gone), cluster.quota(*key)
        if left + max(each.charge for each in gone) <= quota:  # the order that is kindest to the plan
            return f"{key[0]} isn't over quota"
        if left < quota and not is_within_quota(cluster, run, gone[0].project, after):
            return f"{run.project} goes beyond its quota and takes {key[0]} below"
    return ""


def _not_evening_out(cluster, run, victims, used, after, factors):
    """Why a claim beyond quota may not have the GPUs of these victims, whatever that loses; else empty."""
    rivals = {}
    for victim in victims:
        if run.job in cluster.displaced:
            return f"{run.job} has been displaced since the last news"
        if victim.was_held and cluster.now < victim.started_at + cluster.settings.patience:
            return f"room was held for {victim.job} less than `patience` ago"
        if pair := parting(cluster, run.project, victim.project):
            rivals.setdefault((*pair, victim.group), []).append(victim.charge)
    for (ours, theirs, group), charges in rivals.items():
        left = used[theirs, group] - sum(charges)
        stands_above = [
            standing(cluster, theirs, group, left + max(charges), weights)
            > standing(cluster, ours, run.group, after[ours, run.group], weights)
            for weights in (factors, {})
        ]
        if not stands_above[0]:
            return f"{theirs} doesn't stand above {ours}"
        if _has_been_waiting(cluster, run):
            tier, before = standing(cluster, theirs, group, used[theirs, group], factors)
            our_tier, ours_after = standing(cluster, ours, run.group, after[ours, run.group], factors)
            if tier == our_tier and before <= DRIFT_TOLERATED * ours_after:
                return f"{run.job} has been waiting, and {theirs} has only drifted above {ours}"
        if not stands_above[1] and left <= cluster.quota(theirs, group):
            return f"only past use speaks for it, and it leaves {theirs} nothing beyond its quota"
    return ""


def _is_out_of_patience(cluster, run):
    patience = cluster.settings.patience
    since = cluster.records.counters.shares.below_since.get(f"{run.group}/{run.project}")
    return not patience or (since is not None and cluster.now >= since + patience)


def _has_been_waiting(cluster, run):
    """Since before the last news, which was no edit of the Projects."""
    record, edited_in = cluster.later.jobs.get(run.job), cluster.later.counters.shares.edited_in
    is_old = record is not None and max(record.first_seen, edited_in) < cluster.epoch
    return is_old and not _is_out_of_patience(cluster, run)


def _too_dear(cluster, run, victims):
    if _is_out_of_patience(cluster, run):
        return ""
    lost = sum(cluster.seconds_at_risk(each) * (each.charge or 1) for each in victims)
    return f"that loses {float(lost):g} GPU-seconds" if lost > cluster.settings.max_work_lost + 0.01 else ""


def _is_free_loan(cluster, run, victim):
    hold = run.job in cluster.records.jobs and cluster.records.jobs[run.job].hold
    return cluster.has_checkpoints(victim) or (hold and cluster.now >= hold.since + cluster.settings.patience)


def _for_gpus(cluster, run, victims, for_cpu, used):
    """Yields (rule, cause) for each set of weights, with None where those allow it."""
    after = shifted(cluster, used, [each for each in victims if each not in for_cpu], [run])
    victims = [each for each in victims if not (run.charge and cluster.is_idle(each))]
    loans = [each for each in victims if run.job in each.yields_to]
    taken = [each for each in victims if each.project != run.project and each not in (*loans, *for_cpu)]
    beyond = [each for each in taken if not is_within_quota(cluster, run, each.project, after)]
    counted = beyond + [
        each
        for each in loans
        if not (is_within_quota(cluster, run, each.project, after) or _is_free_loan(cluster, run, each))
        and not outranks(cluster, run.job, each.job)
    ]
    for factors in cluster.weight_factors:
        cause = not_borrowed(cluster, run, taken, used, after)
        cause = cause or _not_evening_out(cluster, run, beyond, used, after, factors)
        if not all(is_within_quota(cluster, run, each.project, after) for each in for_cpu):
            cause = "only a job within quota reclaims CPU or memory"
        dear = _too_dear(cluster, run, counted)
        yield ("unfair", cause) if cause else ("work lost", dear) if dear else None


def _fits_beside_their_gpus(run, victims, nodes):
    nodes = {each.node: copy.copy(nodes[each.node]) for each in run.placements}
    for victim in victims:
        for placement in victim.placements:
            if node := nodes.get(placement.node):
                node.book(victim, placement, 1, only_gpus=True)
    counts = Counter(each.node for each in run.placements)
    if all(nodes[name].room_for(run.request, count) == count for name, count in counts.items()):
        return True
    for placement in run.placements:  # a gang of GPU shares may fit in a way that `room_for` doesn't try
        nodes[placement.node].book(run, placement, 1)
    return not any(nodes[each.node].overbooked(run.request, each) for each in run.placements)


def unfair(cluster, run, victims, views, cleared):
    """(rule, cause) where these victims may not make way for `run`; else None.

    Each view is a use that counts them and not it. The cluster has neither.
    """
    names = {each.node for each in run.placements}
    hungry = [
        victim
        for victim in victims
        if victim.project != run.project
        and any(
            any(node.beyond_share(victim)) and run.charge and not any(node.beyond_share(run))
            for node in (cluster.nodes[name] for name in names)
        )
    ]
    found = _unfair_for_cpu(cluster, run, victims, hungry, views, cleared)
    # A job of its own may have been a victim too, until it took a hungry job's GPUs instead.
    on_its_nodes = {job for name in names if found and hungry for job in cluster.nodes[name].jobs}
    for job in sorted(on_its_nodes & cluster.runs.keys() & cluster.desired.jobs.keys()):
        if found and outranks(cluster, run.job, job):
            cluster.remove(spared := cluster.runs[job])
            found = _unfair_for_cpu(cluster, run, [*victims, spared], hungry, views, {}) and found
            cluster.add(spared)
    return found


def _unfair_for_cpu(cluster, run, victims, hungry, views, cleared):
    """With any of the `hungry` victims stopped for their CPU or memory."""
    found = []
    for for_cpu in subsets(hungry) if len(hungry) <= _MOST_TRIED else ((), hungry):
        moments = cluster.nodes, cluster.nodes | cleared
        if not for_cpu or any(_fits_beside_their_gpus(run, for_cpu, nodes) for nodes in moments):
            found += [each for used in views for each in _for_gpus(cluster, run, victims, for_cpu, used)]
            if None in found:
                return None
    return found[0]


def outranks(cluster, claimant, victim):
    ours, theirs = cluster.desired.jobs[claimant], cluster.desired.jobs[victim]
    return ours.project == theirs.project and ours.terms.priority > theirs.terms.priority


def shield(cluster, claimant, victim):
    """Why this job may not be displaced whatever the standings; else empty."""
    age = cluster.now - victim.started_at
    if victim.job not in cluster.desired.jobs:
        return "it isn't in the repo"
    if cluster.protected(victim):
        return "it isn't preemptible"
    if age < cluster.desired.projects[victim.project].min_runtime:
        return "it hasn't had its minRuntime"
    if victim.epoch == cluster.epoch:
        if age < SETTLING_TIME:
            return "it has only just started, with no news since"
        if (
            claimant in cluster.displaced
            and outranks(cluster, claimant, victim.job)
            and claimant not in victim.yields_to
            and not cluster.is_idle(victim)
        ):
            return "it started since the last news, and the claimant has been displaced since"
    return ""


def forbidden(cluster, stop, victim):
    """Why this job may not be displaced by that claimant whatever the standings; else empty."""
    if stop.claimant not in cluster.desired.jobs:
        return "the claimant isn't in the repo"
    if cause := shield(cluster, stop.claimant, victim):
        return cause
    by_priority = outranks(cluster, stop.claimant, victim.job)
    is_reserved = cluster.reservations_for(cluster.desired.jobs[stop.claimant].project)
    claimant, is_idle = cluster.desired.jobs[stop.claimant], cluster.is_idle(victim)
    is_own = victim.project == claimant.project
    if victim.job in cluster.reserved_use().covered and not (
        by_priority or is_reserved or (is_idle and is_own)
    ):
        return "it runs in a reservation"
    if is_idle != (stop.reason == "idle"):
        return "the reason is `idle` just where the victim is marked as idle"
    if is_idle and (claimant.terms.request.gpus or by_priority):
        return ""
    if not is_idle and by_priority != (stop.reason == "priority"):
        return "the reason is `priority` just where the victim is its own project's, and lower"
    if is_own and not by_priority and stop.claimant not in victim.yields_to:
        return "its priority isn't lower"
    return ""


def is_by_reservation(cluster, run, victims):
    """Whether the run, which the cluster doesn't have, fits in what is unused of a reservation and of its quota."""
    unused, key = cluster.reserved_use().unused, (run.project, run.group)
    return any(
        unused[each.name]
        and 0 < run.charge <= unused[each.name] + max(cluster.quota(*key) - cluster.used[key], 0)
        and all(at.node in cluster.matching(each) for at in run.placements)
        and not any(each.project in cluster.path(victim.project) for victim in victims)
        for each in cluster.reservations_for(run.project)
    )


def _is_needed_after_all(cluster, run, idle, room, claimants, large_waits):
    """Another claimant has the idle job's room; or the other room may have been held, which a plan doesn't show."""
    for placement in idle.placements:
        node = cluster.nodes[placement.node]
        if node.overbooked(idle.request, placement) and claimants.intersection(node.jobs):
            return True
    is_beyond_quota = cluster.used[run.project, run.group] + run.charge > cluster.quota(
        run.project, run.group
    )
    return large_waits and is_beyond_quota and set(room).isdisjoint(each.node for each in run.placements)


def judge(cluster, displacement, closed_nodes, claimants, awaited, large_waits):
    """Yields (rule, message), once the claimant and the jobs that start beside it are running.

    A plan doesn't say when each choice was made, so it is enough that the standings allow it at one of three
    moments: at the stop, now, or with the `awaited` runs, which start on nodes that are still being reset.
    """
    run, job = cluster.runs[displacement.claimant], cluster.desired.jobs[displacement.claimant]
    victims = displacement.victims
    undone = shifted(cluster, cluster.used, [run], victims)
    views = *displacement.views, undone, shifted(cluster, undone, come=awaited)
    cluster.remove(run)
    is_reserved = displacement.by_reservation or is_by_reservation(cluster, run, victims)
    if not is_reserved and (found := unfair(cluster, run, victims, views, displacement.cleared)):
        yield found[0], f"{run.job} displaces {[victim.job for victim in victims]}, but {found[1]}"
    names = displacement.open_nodes - closed_nodes - cluster.refusers(job)
    for each in (
        cluster.reservations_for(run.project) if is_reserved else ()
    ):  # elsewhere it would only borrow
        names &= cluster.matching(each)
    nodes = [cluster.nodes[name] for name in names]
    for victim in victims:
        again = cluster.runs.get(victim.job)
        # Where it took its new room from a third job, sparing it would spare that one too.
        back = replace(victim, job=f"{victim.job}'") if again and again.job in claimants else victim
        if again and back is victim:
            cluster.remove(again)
        cluster.add(back)
        room = cluster.fits(job, nodes)
        if room and not (
            cluster.is_idle(victim)
            and _is_needed_after_all(cluster, run, victim, room, claimants, large_waits)
        ):
            there = cluster.run_on(job, room)
            rest = [each for each in victims if each is not victim]
            if is_by_reservation(cluster, there, rest) or not unfair(cluster, there, rest, views, {}):
                yield "wasted stop", f"{run.job} would fit on {room[:3]} with {victim.job} spared"
        cluster.remove(back)
        if again and back is victim:
            cluster.add(again)
    cluster.add(run)


def idle_room(cluster, job, nodes):
    """Nodes among these on which a waiting job would fit, were the idle jobs gone; else empty."""
    cleared, covered = {node.name: node for node in nodes}, cluster.reserved_use().covered
    for run in filter(cluster.is_idle, cluster.runs.values()) if job.terms.request.gpus else ():
        is_heard = all(cluster.nodes[at.node].report.ready for at in run.placements)
        is_covered = run.job in covered and run.project != job.project
        if is_heard and not (is_covered or shield(cluster, job.id, run)):
            for placement in (at for at in run.placements if at.node in cleared):
                cleared[placement.node] = copy.copy(cleared[placement.node])
                cleared[placement.node].book(run, placement, -1)
    changed = any(cleared[node.name] is not node for node in nodes)
    return cluster.fits(job, cleared.values()) if changed else []


def owed_room(cluster, job, node):
    """The jobs whose borrowed room would make a place here for one replica within quota; else None."""
    if not cluster.quota(job.project, node.group) or cluster.objection(job, node):
        return None
    if not node.emptied().room_for(job.terms.request, 1):
        return None
    run = cluster.run_on(job, [node.name])
    after = shifted(cluster, cluster.used, come=[run])
    ceiling = cluster.ceiling(job, run.group, run.charge, [node.name])
    if ceiling or not is_within_quota(cluster, run, run.project, after):
        return None
    use = cluster.reserved_use()
    rivals = [
        each
        for each in map(cluster.runs.get, sorted(node.jobs))
        if parting(cluster, run.project, each.project)
        and is_within_quota(cluster, run, each.project, after)
        and not (shield(cluster, job.id, each) or each.job in use.covered)
        and all(cluster.nodes[at.node].report.ready for at in each.placements)
    ][:_MOST_TRIED]
    takes_cpu = run.charge and not any(node.beyond_share(run))
    for victims in subsets([each for each in rivals if each.charge]):
        if not_borrowed(cluster, run, victims, cluster.used, after):
            continue
        cleared, gone = copy.copy(node), list(victims)
        for each in rivals:
            here = [at for at in each.placements if at.node == node.name]
            cpu, memory = node.beyond_share(each)
            if each in victims:
                for placement in here:
                    cleared.book(each, placement, -1)
            elif takes_cpu and (cpu or memory) and each.job not in use.users:
                cleared.cpu -= cpu * len(here) * each.request.cpu
                cleared.memory -= memory * len(here) * each.request.memory
                gone.append(each)
        if cleared.room_for(run.request, 1):
            return [each.job for each in gone]
    return None
