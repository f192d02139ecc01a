"""NVIDIA's MIG profiles, and where on a GPU each may be placed."""

from collections.abc import Sequence
from typing import NamedTuple

from reconciler.model.hardware import GIB, Gpu, short_model


class Profile(NamedTuple):
    compute: int  # slices
    memory: int  # slices
    starts: tuple[int, ...]  # the memory slices it may begin at


class Family(NamedTuple):
    """GPUs that share one table of profiles."""

    name: str
    models: tuple[str, ...]
    memory_gb: range
    compute: int  # slices in a whole GPU
    profiles: dict[str, Profile]

    def layout(self, names: Sequence[str]) -> tuple[int, ...] | None:
        """The first memory slice of each instance, or None where they can't share one GPU."""
        if any(name not in self.profiles for name in names):
            return None
        profiles = [self.profiles[name] for name in names]
        if sum(profile.compute for profile in profiles) > self.compute:
            return None
        return _place(profiles, 0)


def _place(profiles: Sequence[Profile], taken: int) -> tuple[int, ...] | None:
    if not profiles:
        return ()
    for start in profiles[0].starts:
        span = ((1 << profiles[0].memory) - 1) << start
        if not span & taken and (rest := _place(profiles[1:], taken | span)) is not None:
            return (start, *rest)
    return None


def _seven_slices(*gigabytes: int) -> dict[str, Profile]:
    """The profiles of a GPU with so much memory in one, two, four and all eight of its memory slices."""
    size = dict(zip((1, 2, 4, 8), gigabytes, strict=True))
    shapes = (
        Profile(1, 1, (0, 1, 2, 3, 4, 5, 6)),
        Profile(1, 2, (0, 2, 4, 6)),
        Profile(2, 2, (0, 2, 4)),
        Profile(3, 4, (0, 4)),
        Profile(4, 4, (0,)),
        Profile(7, 8, (0,)),
    )
    return {f"{each.compute}g.{size[each.memory]}gb": each for each in shapes}


_A30_PROFILES = {
    "1g.6gb": Profile(1, 1, (0, 1, 2, 3)),
    "2g.12gb": Profile(2, 2, (0, 2)),
    "4g.24gb": Profile(4, 4, (0,)),
}
_A100, _H100 = ("a100", "a800"), ("h100", "h800")
FAMILIES = (
    Family("A100 40GB", _A100, range(36, 45), 7, _seven_slices(5, 10, 20, 40)),
    Family("A100 or H100 80GB", _A100 + _H100, range(72, 86), 7, _seven_slices(10, 20, 40, 80)),
    Family("H200", ("h200",), range(128, 146), 7, _seven_slices(18, 35, 71, 141)),
    Family("A30", ("a30",), range(21, 26), 4, _A30_PROFILES),
)


def family_of(gpu: Gpu) -> Family | None:
    model, size = short_model(gpu.model), gpu.memory // GIB
    return next((each for each in FAMILIES if model in each.models and size in each.memory_gb), None)


def layout_problem(gpus: Sequence[Gpu], names: Sequence[str]) -> str:
    """Why these GPUs can't each be split into these instances; empty where they can."""
    for gpu in gpus:
        family = family_of(gpu)
        if family is None:
            return f"no MIG profiles are known for its {gpu.model} of {round(gpu.memory / GIB)} GiB"
        if family.layout(names) is None:
            return f"its {family.name} can't be split into {', '.join(names)}"
    return ""
