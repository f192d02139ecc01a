"""Chooses the GPUs of a node that talk to each other fastest."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from math import comb

from reconciler.model.hardware import UNLINKED_BANDWIDTH, Hardware

LinkTable = tuple[tuple[int, ...], ...]

_MOST_SETS = comb(16, 8)  # every node of up to 16 GPUs is searched in full


def link_table(hardware: Hardware) -> LinkTable:
    stated: dict[tuple[int, int], int] = {}
    for link in hardware.links:
        for pair in combinations(sorted(link.gpus), 2):
            stated[pair] = max(stated.get(pair, 0), link.bandwidth)
    indices = range(len(hardware.gpus))
    return tuple(
        tuple(stated.get((min(a, b), max(a, b)), UNLINKED_BANDWIDTH) for b in indices) for a in indices
    )


def link_quality(links: LinkTable, gpus: Sequence[int]) -> tuple[int, int]:
    """The slowest link among the GPUs, then the total."""
    speeds = [links[a][b] for a, b in combinations(gpus, 2)]
    return min(speeds, default=0), sum(speeds)


@lru_cache(maxsize=4096)
def best_linked(links: LinkTable, free: tuple[int, ...], count: int) -> tuple[int, ...]:
    if count == 0:
        return ()
    if count == 1:  # it has no links of its own, so leave the best-linked GPUs to larger jobs
        return (min(free, key=lambda gpu: sum(links[gpu][other] for other in free if other != gpu)),)
    sets: Iterable[tuple[int, ...]] = combinations(free, count)
    if comb(len(free), count) > _MOST_SETS:
        sets = (_grown(links, free, seed, count) for seed in free)
    return max(sets, key=lambda gpus: link_quality(links, gpus))


def _grown(links: LinkTable, free: tuple[int, ...], seed: int, count: int) -> tuple[int, ...]:
    chosen = [seed]

    def closeness(gpu: int) -> tuple[int, int]:
        speeds = [links[gpu][other] for other in chosen]
        return min(speeds), sum(speeds)

    while len(chosen) < count:
        chosen.append(max((gpu for gpu in free if gpu not in chosen), key=closeness))
    return tuple(sorted(chosen))
