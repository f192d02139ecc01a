"""A problem found in a cluster repo or another input file."""

from collections.abc import Sequence
from typing import Literal

from reconciler.model.errors import ReconcilerError
from reconciler.model.value import Value


class Diagnostic(Value, frozen=True):
    """An error or a warning, with where it is and how to fix it."""

    severity: Literal["error", "warning"]
    file: str  # relative to the cluster repo, with forward slashes; empty for the repo as a whole
    line: int  # from 1
    column: int
    code: str  # stable; listed in docs/reference/diagnostics.md
    message: str
    hint: str
    source: str = ""  # the line as typed


class InvalidInput(ReconcilerError):
    """Input with errors, on which nothing was done."""

    def __init__(self, message: str, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__(message)
        self.diagnostics = tuple(diagnostics)
