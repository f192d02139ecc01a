"""Flags whose value is a duration."""

from reconciler.model.errors import ReconcilerError


def seconds_of(flag: str, text: str) -> float:
    from reconciler.model.quantities import parse_duration

    try:
        return parse_duration(text)
    except ReconcilerError as error:
        raise ReconcilerError(f"{flag}: {error.message}", error.hint) from error
