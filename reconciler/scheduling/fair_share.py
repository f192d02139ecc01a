"""The share of a group that each project would have if GPUs could be divided freely."""

from collections.abc import Mapping
from fractions import Fraction

from reconciler.scheduling.accounts import Account

Amount = int | Fraction


def fair_shares(root: Account, capacity: int, demand: Mapping[Account, int]) -> dict[Account, Amount]:
    """For every account under the root. `demand` is by leaf, and includes what runs."""
    appetites: dict[Account, int] = {}
    _appetite(root, demand, appetites)
    shares: dict[Account, Amount] = {}
    _divide(root, capacity, appetites, shares)
    return shares


def _appetite(account: Account, demand: Mapping[Account, int], appetites: dict[Account, int]) -> int:
    """The most that an account can use; the rest of its part passes to others."""
    wanted = demand.get(account, 0) + sum(_appetite(child, demand, appetites) for child in account.children)
    bounds = [max(limit.most - (limit.used - account.used), 0) for limit in account.own_limits]
    if not account.weight:
        bounds.append(account.quota)
    appetites[account] = min([wanted, *bounds])
    return appetites[account]


def _divide(
    parent: Account, amount: Amount, appetites: Mapping[Account, int], shares: dict[Account, Amount]
) -> None:
    children = parent.children
    guaranteed = _fill(amount, {each: (each.quota, min(each.quota, appetites[each])) for each in children})
    spare = amount - sum(guaranteed.values())
    extra = _fill(spare, {each: (each.weight, appetites[each] - guaranteed[each]) for each in children})
    for child in children:
        shares[child] = guaranteed[child] + extra[child]
        if child.children:
            _divide(child, shares[child], appetites, shares)


def _fill(amount: Amount, claims: Mapping[Account, tuple[int, Amount]]) -> dict[Account, Amount]:
    """Divides by weight; `claims` has each account's weight and the most that it takes."""
    given: dict[Account, Amount] = dict.fromkeys(claims, 0)
    hungry = {account: claim for account, claim in claims.items() if all(claim)}
    while hungry:
        weights = sum(weight for weight, _ in hungry.values())
        sated = [each for each, (weight, most) in hungry.items() if most * weights <= amount * weight]
        if not sated:
            return given | {each: Fraction(amount * weight, weights) for each, (weight, _) in hungry.items()}
        for account in sated:
            given[account] = hungry.pop(account)[1]
            amount -= given[account]
    return given
