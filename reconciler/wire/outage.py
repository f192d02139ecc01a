"""The failure that is worth waiting out, whoever was asked."""

from reconciler.model.errors import ReconcilerError


class Outage(ReconcilerError):
    """The other end didn't answer, and may be back."""
