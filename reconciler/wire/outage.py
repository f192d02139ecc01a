"""The error for a server or a Kubernetes API that doesn't answer. Callers may wait and try again."""

from reconciler.model.errors import ReconcilerError


class Outage(ReconcilerError):
    """The other end didn't answer, and may be back."""
