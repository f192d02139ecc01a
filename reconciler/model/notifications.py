"""What a Project or a Job asks to be told about, and where."""

from typing import Literal, get_args

from reconciler.model.value import Value

Occasion = Literal["failure", "displacement", "end", "idle"]
OCCASIONS: tuple[Occasion, ...] = get_args(Occasion)

NEEDS_A_SERVER = "notifications are sent only while `reconciler serve` runs"


class NotifyRule(Value, frozen=True):
    """One entry of `notify`. It is no part of the run hash."""

    secret: str  # the name of one of the project's secrets, which holds the addresses
    events: tuple[Occasion, ...]

    def __str__(self) -> str:
        return f"{self.secret} ({', '.join(self.events)})"


def is_address(text: str) -> bool:
    """Whether an address was typed where a secret's name belongs."""
    return "://" in text or "@" in text
