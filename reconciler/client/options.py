"""The options of `Client.run`, which are the flags of `reconciler run`."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from reconciler.model.errors import ReconcilerError
from reconciler.wire.jobs import Flags

Texts = str | Sequence[str]


class JobOptions(TypedDict, total=False):
    """Each sets the Job's field of that name. Sizes and durations are text, like "16Gi" and "1h30m"."""

    name: str
    project: str
    image: str
    env: Mapping[str, object] | Sequence[str]
    secrets: Mapping[str, str] | Sequence[str]
    workdir: str
    ports: Texts
    gpus: int | str
    gpu_memory: str
    gpu_compute: str
    mig_profile: str
    cpu: float | str
    memory: str
    replicas: int | str
    matrix: Mapping[str, Sequence[object]] | Sequence[str]
    max_parallel: int | str
    constraints: Texts
    match_labels: Texts
    tolerations: Texts
    priority: int | str
    preemptible: bool
    restart: Literal["never", "on-failure", "always"]
    timeout: str
    checkpoint_every: str
    after: Texts
    after_ended: Texts
    cron: str
    notify: Texts


_LISTS = ("command", "ports", "constraints", "match_labels", "tolerations", "after", "after_ended", "notify")


def as_flags(options: Mapping[str, object]) -> Flags:
    """As they would be typed. The server checks them."""
    flags: Flags = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            flags[name] = [
                f"{key}={_values(each) if name == 'matrix' else each}" for key, each in value.items()
            ]
        elif isinstance(value, Sequence) and not isinstance(value, str):
            flags[name] = [str(each) for each in value]
        elif value is not None:
            flags[name] = value if isinstance(value, bool) else [str(value)] if name in _LISTS else str(value)
    if bad := [text for each in flags.values() for text in _texts(each) if not _is_utf8(text)]:
        raise ReconcilerError(f"{bad[0]!a} is not UTF-8", "Pass it as UTF-8 text.")
    return flags


def _values(values: Sequence[object]) -> str:
    listed = [values] if isinstance(values, str) else values
    return ",".join(str(each).replace(",", "\\,") for each in listed)


def _texts(flag: str | bool | list[str]) -> list[str]:
    return flag if isinstance(flag, list) else [str(flag)]


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
