"""Errors that a user can act on. Anything else that escapes is a bug."""


class ReconcilerError(Exception):
    """Shown as a message and a hint, with no traceback."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class AnotherWriter(ReconcilerError):
    """Another process is the state's writer."""


class StillRunning(ReconcilerError):
    """The time to wait for a job ran out."""


class BadValue(ReconcilerError, ValueError):
    """Text that doesn't parse. The caller knows the file and line, and adds them."""
