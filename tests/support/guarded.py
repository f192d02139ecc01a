"""The server's guards and access routes on a loopback port, in this process, with no cluster behind them."""

import socket
import threading
from contextlib import contextmanager

from fastapi import Depends, FastAPI, Request
from fastapi.responses import RedirectResponse

from reconciler.model.errors import ReconcilerError
from reconciler.server import access_routes, agent_routes
from reconciler.server.auth import HttpError, require
from reconciler.server.limits import BodyLimit, SizeLimit
from reconciler.server.tls import listen_settings
from reconciler.store.access import AccessStore
from tests.support.cli import eventually

UPLOAD_LIMIT = 1 << 20


def guarded_app(state_dir):
    """`app.state.seen` has the path of every request that arrived."""
    app = FastAPI()
    app.state.access, app.state.seen = AccessStore(state_dir), []
    app.add_exception_handler(HttpError, lambda _, refusal: refusal.response())
    app.add_exception_handler(ReconcilerError, lambda _, e: HttpError(400, e.message, e.hint).response())
    larger = {"/upload": SizeLimit(UPLOAD_LIMIT, "admin")} | agent_routes.BODY_LIMITS | access_routes.LARGER
    app.add_middleware(BodyLimit, larger=larger, patience=1)

    def noting(inner):
        async def note(scope, receive, send):
            app.state.seen.append(scope["path"])
            await inner(scope, receive, send)

        return note

    app.add_middleware(noting)
    app.include_router(agent_routes.router)
    app.include_router(access_routes.router)

    async def length(request: Request):
        return len(await request.body())

    for role in ("read", "admin", "agent", "node"):
        app.post(f"/{role}", dependencies=[Depends(require(role))])(length)
    app.post("/upload")(length)
    app.post("/uploads")(length)
    app.get("/moved")(lambda: RedirectResponse("/elsewhere"))
    return app


@contextmanager
def serving(app, port=0, **tls):
    """Yields its URL."""
    settings = listen_settings(app.state.access.state_dir, "127.0.0.1", **tls)
    server = settings.http_server(app)
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"{settings.scheme}://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started)
            yield url
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
