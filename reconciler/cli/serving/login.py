"""`login`, `logout` and `whoami`."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

from reconciler.cli.common.options import HERE, Output, argument, flag
from reconciler.cli.common.output import show, show_outcome
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.errors import ReconcilerError
from reconciler.render.text import clean, warning_lines

if TYPE_CHECKING:
    from reconciler.client.login_file import Logins
    from reconciler.model.views import CallerView

_LONGEST_LINE = 1000  # a token is far shorter


def login(
    url: Annotated[str, argument("URL", "The server, like https://head.example.org:8640.")],
    token: Annotated[
        str | None,
        flag("--token TOKEN", "By default it is asked for, or read from a pipe.", envvar="RECONCILER_TOKEN"),
    ] = None,
    output: Output = "text",
) -> None:
    """Check a token, and keep it in your config folder. Commands then work through that server.

    To switch back to a server whose token is still kept, give no token.
    """
    from reconciler.client.connection import check_url
    from reconciler.client.login import login_path
    from reconciler.client.login_file import server_key, write_logins
    from reconciler.client.service import RemoteService
    from reconciler.control.inspecting import reads

    check_url(url)
    url, logins = server_key(url), _kept_logins()
    kept = logins.token_for(url)
    token = (token or _read_token(url, has_kept=bool(kept))).strip() or kept
    if not token:
        hint = "An administrator makes one with `reconciler token create --role user --name NAME`."
        raise ReconcilerError("no token was given", hint)
    caller = RemoteService(url, token).read(reads.whoami)
    write_logins(login_path(), logins.with_login(url, token))
    _show_caller(caller, url, output, f"Logged in to {url}.")
    if variable := _variable_that_wins(url):
        show(warning_lines([f"{variable} is set, and wins over the login: unset it"]), error=True)


def logout(
    url: Annotated[str, argument("URL", "By default, the server that you last logged in to.")] = "",
    output: Output = "text",
) -> None:
    """Forget a server's token. It stays valid until an administrator revokes it."""
    from reconciler.client.login import login_path
    from reconciler.client.login_file import server_key, write_logins

    logins = _kept_logins()
    url = server_key(url or logins.current)
    had_token, left = bool(logins.token_for(url)), logins.without(url)
    write_logins(login_path(), left)
    lines = [f"Logged out of {url}." if had_token else f"You weren't logged in{url and f' to {url}'}."]
    if left.tokens:
        lines.append(f"Tokens are still kept for {', '.join(left.tokens)}.")
    show_outcome(
        {"server": url if had_token else None, "kept": list(left.tokens)}, output, *map(clean, lines)
    )


def whoami(output: Output = "text", *, target: TargetFlags) -> None:
    """Show which server you work through, as whom, and your projects."""
    from reconciler.control.inspecting import reads

    caller = target.reader(HERE).read(reads.whoami)
    place = f"Working through {target.server}." if target.server else "Working without a server."
    _show_caller(caller, target.server, output, place)


def _show_caller(caller: "CallerView", url: str | None, output: str, headline: str) -> None:
    import msgspec

    cluster = f" in the cluster {caller.cluster}" if caller.cluster else ""
    lines = [headline, f"You are {caller.name}, with the role {caller.role}{cluster}."]
    if caller.projects:
        lines.append(f"Your projects: {', '.join(caller.projects)}")
    elif caller.role == "user":
        lines.append(f"You are in no project yet. To run jobs, add {caller.name} to a Project's `members`.")
    show_outcome({"server": url} | msgspec.to_builtins(caller), output, *map(clean, lines))


def _kept_logins() -> "Logins":
    from reconciler.client.login import login_path
    from reconciler.client.login_file import NO_LOGINS, DamagedLogins, read_logins

    try:
        return read_logins(login_path())
    except DamagedLogins:
        return NO_LOGINS


def _read_token(url: str, *, has_kept: bool) -> str:
    from getpass import getpass

    if not sys.stdin:
        return ""
    if not sys.stdin.isatty():
        return sys.stdin.buffer.readline(_LONGEST_LINE).decode(errors="replace")
    try:
        return getpass(f"Token for {url} ({'Enter keeps the last one' if has_kept else 'not shown'}): ")
    except EOFError:
        return ""


def _variable_that_wins(url: str) -> str:
    from reconciler.client.login_file import server_key

    if other := os.environ.get("RECONCILER_SERVER"):
        return "" if server_key(other) == url else "RECONCILER_SERVER"
    return "RECONCILER_STATE_DIR" if os.environ.get("RECONCILER_STATE_DIR") else ""
