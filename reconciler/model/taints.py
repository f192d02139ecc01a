"""Taints and tolerations, with Kubernetes' meaning."""

from collections.abc import Iterable
from typing import Literal

from reconciler.model.value import Value

Effect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class Taint(Value, frozen=True):
    key: str
    value: str
    effect: Effect

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Toleration(Value, frozen=True):
    key: str  # empty: every key
    value: str | None = None  # None: any value
    effect: Effect | None = None  # None: any effect

    def permits(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.value in (None, taint.value)
            and self.effect in (None, taint.effect)
        )

    def __str__(self) -> str:
        value = "" if self.value is None else f"={self.value}"
        return f"{self.key}{value}:{self.effect}" if self.effect else f"{self.key}{value}"


def untolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> list[Taint]:
    return [taint for taint in taints if not any(each.permits(taint) for each in tolerations)]


def distinct_tolerations(tolerations: Iterable[Toleration]) -> tuple[Toleration, ...]:
    return tuple(sorted(set(tolerations), key=str))


def merge_taints(*layers: Iterable[Taint]) -> tuple[Taint, ...]:
    """One taint for each key and effect, later layers winning."""
    merged = {(taint.key, taint.effect): taint for layer in layers for taint in layer}
    return tuple(merged[key] for key in sorted(merged))
