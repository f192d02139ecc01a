"""The field `notify`, of a Project and of a Job."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from reconciler.model.errors import BadValue
from reconciler.model.notifications import OCCASIONS, NotifyRule, Occasion, is_address
from reconciler.repo.documents import fields

_MOST_RULES = 10


def _secret(name: str) -> str:
    if is_address(name):  # the message doesn't repeat it, since it may end up in a pull request or a log
        raise BadValue(
            "an address is a secret, so it can't be written here",
            "Store it with `reconciler secret set PROJECT/NAME`, and write that NAME here.",
        )
    return fields.check_name(name)


def _some(events: list[Occasion]) -> list[Occasion]:
    if not events:
        raise BadValue("with no events nothing would be sent", f"List some of {', '.join(OCCASIONS)}.")
    return events


_Events = Annotated[
    list[Occasion],
    BeforeValidator(fields.as_list),
    AfterValidator(_some),
    fields.one_or_many({"enum": list(OCCASIONS)}),
]


class NotifySpec(fields.Section):
    secret: Annotated[str, AfterValidator(_secret), WithJsonSchema(fields.NAME_SCHEMA)]
    """The name of the project's secret that holds the Apprise URLs."""
    events: _Events = list(OCCASIONS)
    """Which of failure, displacement, end and idle are sent. Default: all."""


def _entries(value: Any) -> Any:
    """A name alone stands for `secret: NAME`, and one entry for a list of it."""
    entries = value if isinstance(value, list) else [value]
    if len(entries) > _MOST_RULES:
        raise BadValue(f"there are over {_MOST_RULES} entries", "One secret can hold several addresses.")
    return [{"secret": each} if isinstance(each, str) else each for each in entries]


_Entry = fields.Name | NotifySpec
Notify = Annotated[list[NotifySpec], BeforeValidator(_entries, json_schema_input_type=_Entry | list[_Entry])]


def notify_rules(specs: list[NotifySpec] | None) -> tuple[NotifyRule, ...]:
    """In one order, so that their order in the file changes nothing."""
    if not specs:
        return ()
    asked = {(spec.secret, event) for spec in specs for event in spec.events}
    return tuple(
        NotifyRule(secret, tuple(event for event in OCCASIONS if (secret, event) in asked))
        for secret in sorted({spec.secret for spec in specs})
    )
