"""Reads taints and tolerations in kubectl's notation, `key=value:Effect`."""

from typing import get_args

from reconciler.model.errors import BadValue
from reconciler.model.selector_syntax import check_key, check_value
from reconciler.model.taints import Effect, Taint, Toleration

EFFECTS: tuple[Effect, ...] = get_args(Effect)


def parse_taint(text: str) -> Taint:
    key, value, effect = _parts(text)
    if effect is None:
        raise BadValue(
            f"the taint {text!r} has no effect",
            f"Write {text.strip()}:NoSchedule, or end it in :PreferNoSchedule or :NoExecute.",
        )
    return Taint(key, value or "", effect)


def parse_toleration(text: str) -> Toleration:
    """`key` permits any value and `key=` only the empty one. With no `:Effect` it permits every effect."""
    return Toleration(*_parts(text))


def _parts(text: str) -> tuple[str, str | None, Effect | None]:
    pair, colon, effect = text.partition(":")
    key, equals, value = pair.partition("=")
    return (
        check_key(key.strip()),
        check_value(value.strip()) if equals else None,
        _effect(effect.strip()) if colon else None,
    )


def _effect(text: str) -> Effect:
    for effect in EFFECTS:
        if text == effect:
            return effect
    raise BadValue(f"{text!r} is not a taint effect", "Write NoSchedule, PreferNoSchedule or NoExecute.")
