"""What fair share remembers: since when each project has had less than its share, and what it has borrowed.

Past use lowers a project's weight. The weights are worked out only in a step that brings news, and are then
recorded. So the passing of time alone moves no share, and a snapshot holds all that a plan depends on.
"""

from math import inf, log, prod

from reconciler.model import events as e
from reconciler.model.records import PastUse
from reconciler.planning.world import World
from reconciler.scheduling.accounts import Account

LEAST_WEIGHT = 1 / 8
"""The part of its weight that a project keeps, whatever it has used."""

_UPDATES_IN_A_HALF_LIFE = 100  # at most; each one has the whole queue looked at again


def update_weights(world: World) -> None:
    half_life, history = world.desired.cluster.fair_share.half_life, world.records.counters.shares
    if world.state.queue and history.settings_hash != world.share_settings_hash:
        world.emit(e.SharesEdited(world.share_settings_hash))
    has_news = world.weighed_in != world.records.counters.epoch
    world.weighed_in = world.records.counters.epoch
    if half_life is None:
        if history.borrowed or history.weight_factors:
            world.emit(e.PastUseForgotten())
    elif (
        has_news
        and history.borrowed
        and world.now >= history.weighed_at + half_life / _UPDATES_IN_A_HALF_LIFE
    ):
        by_key = world.state.accounts.by_key
        totals = {
            each: sum(child.stated_weight for child in each.children)
            for each in (*world.state.accounts.roots.values(), *world.state.accounts.all)
        }
        gpus = {
            group: world.state.nodes.gpus_in(group) / world.state.unit for group in world.state.accounts.roots
        }
        factors = {}
        for key, use in sorted(history.borrowed.items()):
            if (account := by_key.get(key)) and account.stated_weight and gpus[account.group]:
                used = use.gpu_seconds(world.now, half_life) * log(2) / half_life / gpus[account.group]
                due = prod(
                    each.stated_weight / totals[each.parent]
                    for each in account.path
                    if each.parent and each.stated_weight
                )
                if (factor := round(max(2 ** (-used / due), LEAST_WEIGHT), 3)) < 1:
                    factors[key] = factor
        world.emit(e.WeightsUpdated(factors))


def record_shares(world: World) -> None:
    """At the end of a step."""
    state, settings = world.state, world.desired.cluster.fair_share
    history = world.records.counters.shares
    if settings.half_life and state.changed_use:
        borrowing = {each.key: _borrowing(world, each) for leaf in state.changed_use for each in leaf.path}
        if not world.has_recorded_shares:
            borrowing = dict.fromkeys(history.borrowed, 0.0) | borrowing
        changed = {
            key: gpus
            for key, gpus in sorted(borrowing.items())
            if gpus != history.borrowed.get(key, _NONE).gpus
        }
        if changed:
            world.emit(e.BorrowingChanged(changed, settings.half_life))
    state.changed_use.clear()
    if state.queue or history.below_since:
        _record_who_is_below(world)
    world.has_recorded_shares = True


def _record_who_is_below(world: World) -> None:
    shares, settings = world.state.fair_shares(), world.desired.cluster.fair_share
    below, known = shares.below_share(), world.records.counters.shares.below_since
    is_below = {} if world.has_recorded_shares else dict.fromkeys(known, False)
    is_below |= {each.key: each in below for each in shares.rejudged}
    shares.rejudged.clear()
    if changed := sorted(key for key in is_below if is_below[key] != (key in known)):
        fell, rose = (tuple(key for key in changed if is_below[key] is side) for side in (True, False))
        world.emit(e.SharesCompared(fell, rose))
    times = world.records.counters.shares.below_since.values()
    if (first := min(times, default=inf)) + settings.patience <= world.now:
        first = min((each for each in times if each + settings.patience > world.now), default=inf)
    world.wake_at = min(world.wake_at, first + settings.patience)


_NONE = PastUse(0.0, 0.0, 0.0)


def _borrowing(world: World, account: Account) -> float:
    return world.gpus(max(account.used - account.promised - account.quota, 0))


def past_use(world: World, account: Account) -> float | None:
    """GPU-hours beyond quota, each counting for half after a half-life. None where it isn't remembered."""
    if (half_life := world.desired.cluster.fair_share.half_life) is None:
        return None
    use = world.records.counters.shares.borrowed.get(account.key, _NONE)
    return round(use.gpu_seconds(world.now, half_life) / 3600, 3)


def weight_factor(account: Account) -> float:
    return round(account.weight / account.stated_weight, 3) if account.stated_weight else 1.0
