"""What all of the users' API shares: its version, which is in its paths, and the body of an error."""

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.value import Value

VERSION = 1
PREFIX = f"/api/v{VERSION}"


class Failure(Value, frozen=True):
    """The body of an error."""

    error: str
    hint: str
    diagnostics: tuple[Diagnostic, ...] = ()
