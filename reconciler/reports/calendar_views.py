"""What is on the cluster's calendar, for `plan`, `status` and the dashboard: windows and reservations."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from reconciler.model.desired import Reservation
from reconciler.model.names import natural_key
from reconciler.model.plan import ComingWindow, QuotaCut, ReservationView
from reconciler.model.policy import Window
from reconciler.model.value import MILLION
from reconciler.planning import queries
from reconciler.planning.nodes.node_info import rollout_of
from reconciler.planning.world import World


def coming_windows(world: World) -> Iterator[ComingWindow]:
    """For a world that has just stepped."""
    by_pool: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(world.awaiting_window, key=natural_key):
        if pool := world.windows.pool_for(world.goals[name].pool, world.records.nodes[name]):
            by_pool[pool.name].append(name)
    for pool_name, nodes in sorted(by_pool.items()):
        window, opens = world.desired.pools[pool_name].rollout.window, world.awaiting_window[nodes[0]]
        assert window
        stops, waits_for = set[str](), set[str]()
        for name in nodes:
            evicts = rollout_of(world.records.nodes[name], world.goals[name]).on_timeout == "evict"
            for job in queries.running_on(world, name):
                if job.timeout_at > opens:
                    (stops if job.preemptible or evicts else waits_for).add(job.id)
        stopped, awaited = (tuple(sorted(each, key=natural_key)) for each in (stops, waits_for - stops))
        causes = tuple(dict.fromkeys(world.goals[name].cause(world.records.nodes[name]) for name in nodes))
        yield ComingWindow(pool_name, opens, opens + window.duration, tuple(nodes), stopped, awaited, causes)


def window_openings(world: World, window: Window, until: float, apart: float = 0) -> Iterator[float]:
    """The present one, if it is open, and those to come. One that follows another within `apart` is left out."""
    zone, after = world.desired.cluster.time_zone, world.now - window.duration
    while (opens := world.calendar.next_time(window.cron, zone, after)) < until:
        yield opens
        after = opens + apart


def reservation_views(world: World) -> Iterator[ReservationView]:
    uses = sorted(queries.reservation_uses(world), key=lambda each: (each.terms.start, each.terms.name))
    for use in uses:
        terms = use.terms
        yield ReservationView(
            terms.name,
            terms.project,
            terms.gpus,
            terms.start,
            terms.end,
            tuple(map(str, terms.constraints)),
            terms.start <= world.now,
            use.used,
            use.missing,
            tuple(_cuts(world, use, uses)),
        )


def _cuts(
    world: World, use: queries.ReservationUse, uses: list[queries.ReservationUse]
) -> Iterator[QuotaCut]:
    tops = [each for each in world.desired.projects.values() if not each.parent]
    own, present = _top_level(world, use.terms), queries.gpus_in_service(world)
    for group, kept in sorted(use.kept.items()):
        quotas = {each.name: each.quota[group] / MILLION for each in tops if each.quota.get(group)}
        short_by = min(sum(quotas.values()) + _most_kept(use, uses)[group] - present[group], kept)
        quotas.pop(own, None)
        if short_by > 0 and quotas:
            yield QuotaCut(group, round(min(short_by, sum(quotas.values())), 6), dict(sorted(quotas.items())))


def _most_kept(use: queries.ReservationUse, uses: list[queries.ReservationUse]) -> Counter[str]:
    """By group, for all reservations together, at any time during this one."""
    most: Counter[str] = Counter()
    rivals = [each for each in uses if each.terms.overlaps(use.terms)]
    for at in {max(each.terms.start, use.terms.start) for each in rivals}:
        most |= sum(
            (Counter(each.kept) for each in rivals if each.terms.start <= at < each.terms.end), Counter()
        )
    return most


def _top_level(world: World, reservation: Reservation) -> str:
    project = world.desired.projects[reservation.project]
    while project.parent:
        project = world.desired.projects[project.parent]
    return project.name
