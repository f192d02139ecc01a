"""The running server's parts, as the routes get them."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeVar, cast

from fastapi import Depends, Request
from msgspec.structs import replace

from reconciler.backends.protocol import Backend
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.control.inspecting.estimates import Estimates
from reconciler.control.notifying.notifier import Notifier
from reconciler.control.serving.controller import Controller
from reconciler.control.serving.repo_follower import RepoFollower
from reconciler.control.serving.use_recorder import UseRecorder
from reconciler.model.gpu_map import Overview
from reconciler.model.people import Caller
from reconciler.model.views import StatusView

T = TypeVar("T")

_NEEDS_APPROVAL = "more has to be stopped or cordoned than was approved; apply again to review it"


class ServerContext(NamedTuple):
    """The control loop, the repo follower if there is one, and the back end for reading."""

    controller: Controller
    follower: RepoFollower | None
    backend: Callable[[], Backend]
    webhook_secret: str
    notifier: Notifier | None = None
    recorder: UseRecorder | None = None

    def view(self, caller: Caller | None = None, estimates: Estimates | None = None) -> ClusterView:
        """A view whose reads show estimates needs the shared ones."""
        use = self.recorder.served if self.recorder else None
        return ClusterView(None, backend=self.backend(), caller=caller, estimates=estimates, served_use=use)

    def projects_of(self, caller: Caller) -> frozenset[str]:
        """By the revision in force now, not that of a cached view: a removed member loses access at once."""
        accepted = self.backend().accepted()
        return frozenset(caller.projects(accepted.desired) if accepted else ())

    def with_server_status(self, result: T) -> T:
        """Adds what only the server knows to a status or an overview. Any other result is left as it is."""
        if isinstance(result, Overview):
            return cast(T, replace(result, status=self._completed(result.status)))
        return cast(T, self._completed(result)) if isinstance(result, StatusView) else result

    def _completed(self, status: StatusView) -> StatusView:
        controller = self.controller
        troubles = (controller.trouble, self.follower.trouble if self.follower else "")
        warnings = [_NEEDS_APPROVAL] if controller.needs_approval else []
        warnings += [*(controller.attempted.warnings if controller.attempted else ()), *status.warnings]
        warnings += self.notifier.warnings if self.notifier else ()
        warnings += self.recorder.warnings if self.recorder else ()
        return replace(
            status,
            follows=controller.follows or None,
            attempted=controller.attempted,
            trouble="; ".join(filter(None, troubles)) or None,
            warnings=tuple(warnings),
        )


async def _server(request: Request) -> ServerContext:
    server: ServerContext = request.app.state.server
    return server


CurrentServer = Annotated[ServerContext, Depends(_server)]
