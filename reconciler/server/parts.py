"""What the routes work with."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

from fastapi import Depends, Request
from msgspec.structs import replace

from reconciler.backends.protocol import Backend
from reconciler.control.inspecting.reads import Reading
from reconciler.control.serving.controller import Controller
from reconciler.control.serving.repo_follower import Follower
from reconciler.model.views import StatusView


class Parts(NamedTuple):
    controller: Controller
    follower: Follower | None
    reader: Callable[[], Backend]
    webhook_secret: str

    def reading(self) -> Reading:
        return Reading(None, backend=self.reader())

    def status(self, reading: Reading) -> StatusView:
        return self.with_news(reading.status())

    def with_news(self, status: StatusView) -> StatusView:
        """Adds what only the server knows."""
        controller = self.controller
        troubles = (controller.trouble, self.follower.trouble if self.follower else "")
        warnings = [*(controller.attempted.warnings if controller.attempted else ()), *status.warnings]
        if controller.needs_approval:
            warnings.insert(
                0, "more has to be stopped or cordoned than was approved; apply again to review it"
            )
        return replace(
            status,
            follows=controller.follows or None,
            attempted=controller.attempted,
            trouble="; ".join(filter(None, troubles)) or None,
            warnings=tuple(warnings),
        )


async def _parts(request: Request) -> Parts:
    parts: Parts = request.app.state.parts
    return parts


Served = Annotated[Parts, Depends(_parts)]
