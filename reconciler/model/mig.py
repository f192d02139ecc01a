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


def _seven_slices(names: str) -> dict[str, Profile]:
    shapes = (
        Profile(1, 1, (0, 1, 2, 3, 4, 5, 6)),
        Profile(1, 2, (0, 2, 4, 6)),
        Profile(2, 2, (0, 2, 4)),
        Profile(3, 4, (0, 4)),
        Profile(4, 4, (0,)),
        Profile(7, 8, (0,)),
    )
    return dict(zip(names.split(), shapes, strict=True))


FAMILIES = (
    Family(
        "A100 40GB",
        ("a100", "a800"),
        range(36, 45),
        7,
        _seven_slices("1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb"),
    ),
    Family(
        "A100 or H100 80GB",
        ("a100", "a800", "h100", "h800"),
        range(72, 86),
        7,
        _seven_slices("1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb"),
    ),
    Family(
        "H200",
        ("h200",),
        range(128, 146),
        7,
        _seven_slices("1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb"),
    ),
    Family(
        "A30",
        ("a30",),
        range(21, 26),
        4,
        {
            "1g.6gb": Profile(1, 1, (0, 1, 2, 3)),
            "2g.12gb": Profile(2, 2, (0, 2)),
            "4g.24gb": Profile(4, 4, (0,)),
        },
    ),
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
