"""The target flags, which say where the cluster is. They are added in one place to each command that needs them."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import typer

from reconciler.cli.common.options import HERE, StateDir, flag
from reconciler.model.errors import ReconcilerError

if TYPE_CHECKING:
    from reconciler.client.api import Client
    from reconciler.control.backend_choice import KubernetesTarget, Location
    from reconciler.control.service import Reader, Service

Command = TypeVar("Command")

Server = Annotated[
    str | None,
    flag(
        "--server URL",
        "Work through this server instead of your login's, or `local` for none.",
        envvar="RECONCILER_SERVER",
    ),
]
Token = Annotated[
    str | None,
    flag(
        "--token TOKEN", "Instead of your login's; better set in the environment.", envvar="RECONCILER_TOKEN"
    ),
]
OnKubernetes = Annotated[
    bool, flag("--kubernetes", "Work on the Kubernetes cluster of KUBECONFIG, or of this Pod.")
]
Context = Annotated[str | None, flag("--context NAME", "For --kubernetes; by default the current one.")]
Namespace = Annotated[
    str | None, flag("--namespace NAME", "For --kubernetes; by default the context's, or else reconciler.")
]

_PLACES = {  # by parameter, the flags of which a command can follow only one
    "snapshot": "--observed",
    "offline": "--offline",
    "kubernetes": "--kubernetes",
    "server": "--server",
    "state_dir": "--state-dir",
}


def chosen_cluster(kubernetes: bool, context: str | None, namespace: str | None) -> "KubernetesTarget | None":
    if not kubernetes:
        if context or namespace:
            raise ReconcilerError("--context and --namespace go with --kubernetes", "Give --kubernetes too.")
        return None
    from reconciler.control.backend_choice import KubernetesTarget

    return KubernetesTarget(context, namespace)


class TargetFlags(NamedTuple):
    """The target flags as given. They choose the local back end, a server or Kubernetes."""

    state_dir: StateDir = None
    server: Server = None
    token: Token = None
    kubernetes: OnKubernetes = False
    context: Context = None
    namespace: Namespace = None

    def with_login(self) -> "TargetFlags":
        """With what `login` has kept in the place of a missing server or token."""
        from reconciler.client.login import find_server

        found = find_server(self.server, self.token)
        return self._replace(server=found.url, token=found.token) if found else self._replace(server=None)

    def cluster(self) -> "KubernetesTarget | None":
        if self.kubernetes and self.server:
            hint = "Give only one. If RECONCILER_SERVER is set, it counts as --server: unset it."
            raise ReconcilerError("--kubernetes and --server each say where the cluster is", hint)
        return chosen_cluster(self.kubernetes, self.context, self.namespace)

    def service(self, folder: Path, *, loads_repo: bool = False) -> "Service":
        """A folder that was given must be the server's cluster's. A command that `loads_repo` checks that itself."""
        cluster = self.cluster()
        if self.server:
            from reconciler.client.login import OTHER_CLUSTER_HINT
            from reconciler.client.service import RemoteService

            name = None if loads_repo or folder == HERE else _cluster_named_by(folder)
            service = RemoteService(self.server, self.token or "")
            if name and (served := service.desired.cluster.name) not in ("", name):
                raise ReconcilerError(
                    f"the server runs the cluster {served!r}, but {folder} is for {name!r}",
                    OTHER_CLUSTER_HINT,
                )
            return service
        from reconciler.control.backend_choice import Location
        from reconciler.control.local_service import LocalService

        return LocalService(Location(folder, self.state_dir, cluster))

    def client(self, folder: Path) -> "Client":
        from reconciler.client.api import Client

        return Client.of(self.service(folder))

    def reader(self, folder: Path, snapshot: Path | None = None) -> "Reader":
        if snapshot is None:
            return self.service(folder).reader()
        from reconciler.control.backend_choice import Location
        from reconciler.control.inspecting.cluster_view import ClusterView

        return ClusterView(Location(folder), snapshot)

    def local_location(self, folder: Path, command: str) -> "Location":
        from reconciler.control.backend_choice import Location

        if self.cluster() or self.server:
            hint = "Leave out --server and --kubernetes, and unset RECONCILER_SERVER."
            raise ReconcilerError(f"`{command}` is for the local back end only", hint)
        return Location(folder, self.state_dir)


def _cluster_named_by(folder: Path) -> str | None:
    from reconciler.control.backend_choice import cluster_named_by

    return cluster_named_by(folder)


def ignores_login(command: Command) -> Command:
    """Marks a command that is for the local back end only."""
    vars(command)["ignores_login"] = True
    return command


def with_target_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameter `target` with a flag for each field of `TargetFlags`."""
    signature = inspect.signature(command)
    if "target" not in signature.parameters:
        return command

    @wraps(command)
    def run(invocation: typer.Context, **arguments: Any) -> None:
        target = TargetFlags(*(arguments.pop(name) for name in TargetFlags._fields))
        given = [name for name in _PLACES if _is_on_command_line(invocation, name)]
        if len(given) > 1:
            flags = " and ".join(_PLACES[name] for name in given)
            raise ReconcilerError(f"{flags} each say where the cluster is", "Give only one.")
        if given and given[0] not in ("server", "kubernetes"):
            target = target._replace(server=None)  # a flag wins over the environment
        elif target.server == "local" or not (target.kubernetes or "ignores_login" in vars(command)):
            target = target.with_login()
        if _is_on_command_line(invocation, "token") and not target.server:
            raise ReconcilerError(
                "--token goes with --server", "Give --server too, log in, or leave out --token."
            )
        target.cluster()
        command(target=target, **arguments)

    own = [each for each in signature.parameters.values() if each.name != "target"]
    added = [
        each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(TargetFlags).parameters.values()
    ]
    added.append(inspect.Parameter("invocation", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
    vars(run)["__signature__"] = signature.replace(parameters=own + added)
    run.__annotations__ = {each.name: each.annotation for each in own + added}
    return run


def _is_on_command_line(invocation: typer.Context, name: str) -> bool:
    source = invocation.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
