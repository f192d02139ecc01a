"""Reads taints and tolerations in kubectl's notation, `key=value:Effect`."""

from typing import get_args

from reconciler.model.errors import BadValue
from reconciler.model.selector_syntax import check_key, check_value
from reconciler.model.taints import Effect, Taint, Toleration


def parse_taint(text: str) -> Taint:
    key, value, effect = _parts(text)
    if effect is None:
        hint = f"Write {text.strip()}:NoSchedule, or end it in :PreferNoSchedule or :NoExecute."
        raise BadValue(f"the taint {text!r} has no effect", hint)
    return Taint(key, value or "", effect)


def parse_toleration(text: str) -> Toleration:
    """`key` permits any value and `key=` only the empty one. With no `:Effect` it permits every effect."""
    return Toleration(*_parts(text))


def _parts(text: str) -> tuple[str, str | None, Effect | None]:
    pair, colon, typed = map(str.strip, text.partition(":"))
    key, equals, value = map(str.strip, pair.partition("="))
    key, value = check_key(key), check_value(value)
    effect = next((each for each in get_args(Effect) if each == typed), None)
    if colon and not effect:
        raise BadValue(f"{typed!r} is not a taint effect", "Write NoSchedule, PreferNoSchedule or NoExecute.")
    return key, value if equals else None, effect
