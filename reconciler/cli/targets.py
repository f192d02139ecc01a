"""The options that choose a cluster's back end, added in one place to every command that needs one."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from reconciler.cli.options import StateDir
from reconciler.model.errors import ReconcilerError

if TYPE_CHECKING:
    from reconciler.control.cluster import Place
    from reconciler.control.service import Readings, Service

Server = Annotated[
    str | None,
    typer.Option(
        "--server", envvar="RECONCILER_SERVER", metavar="URL", help="Work through this `reconciler serve`."
    ),
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token",
        envvar="RECONCILER_TOKEN",
        metavar="TOKEN",
        help="For --server; better set in the environment.",
    ),
]


class Where(NamedTuple):
    state_dir: StateDir = None
    server: Server = None
    token: Token = None

    def service(self, folder: Path) -> "Service":
        if self.server:
            from reconciler.client.service import RemoteService

            return RemoteService(self.server, self.token or "")
        from reconciler.control.local import LocalService

        return LocalService(self.local_place(folder, ""))

    def reading(self, folder: Path, snapshot: Path | None = None) -> "Readings":
        if snapshot is None:
            return self.service(folder).reading()
        from reconciler.control.cluster import Place
        from reconciler.control.reading import Reading

        return Reading(Place(folder), snapshot)

    def local_place(self, folder: Path, command: str) -> "Place":
        from reconciler.control.cluster import Place

        if self.server:
            hint = "Leave out --server, and unset RECONCILER_SERVER."
            raise ReconcilerError(f"`{command}` is for the local back end only", hint)
        return Place(folder, self.state_dir)


def targeted(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the fields of `Where` in the place of a command's parameter `where`."""
    signature = inspect.signature(command)
    if "where" not in signature.parameters:
        return command

    @wraps(command)
    def run(**arguments: Any) -> None:
        command(where=Where(*(arguments.pop(name) for name in Where._fields)), **arguments)

    own = [each for each in signature.parameters.values() if each.name != "where"]
    added = [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(Where).parameters.values()]
    vars(run)["__signature__"] = signature.replace(parameters=own + added)
    run.__annotations__ = {each.name: each.annotation for each in own + added}
    return run
