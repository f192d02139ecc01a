"""`token` and `secret`: the credentials and values that can't be kept in git."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from reconciler.cli.common.options import Output, argument, flag, seconds_of
from reconciler.cli.common.output import show, show_json, show_outcome, show_result
from reconciler.cli.common.target_flags import TargetFlags
from reconciler.model.errors import ReconcilerError
from reconciler.render.text import moment, table

if TYPE_CHECKING:
    from reconciler.client.access import RemoteAccess
    from reconciler.store.access import AccessStore


_Secret = Annotated[str, argument("[PROJECT/]NAME", "As a job's `secrets` name it.")]
_Project = Annotated[str, flag("-p --project PROJECT", "The project that it belongs to.")]


def create_token(
    role: Annotated[
        Literal["agent", "plan", "read", "user", "admin"],
        flag(
            "--role",
            "`user` is a member of projects, `agent` joins machines, `plan` is for CI, `read` looks at everything, "
            "`admin` also changes it.",
        ),
    ],
    name: Annotated[
        str, flag("--name NAME", "For a user, as `members` lists them. Otherwise, to recognise it by.")
    ] = "",
    expires: Annotated[str | None, flag("--expires DURATION", "Such as 30d. By default, never.")] = None,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Print a new token. It can't be shown again.

    With neither --server nor --state-dir, it is for a `serve` on this machine with its default state folder.
    """
    from reconciler.server.tls import fingerprint
    from reconciler.store.access import AccessStore

    lifetime = None if expires is None else seconds_of("--expires", expires)
    access = _access(target)
    if isinstance(access, AccessStore):
        token = access.create_token(role, name, lifetime, fingerprint(access.state_dir))
    else:
        token = access.create_token(role, name, lifetime)
    show_outcome({"token": token, "role": role, "name": name}, output, token)


def list_tokens(output: Output = "text", *, target: TargetFlags) -> None:
    """List the tokens and the nodes' credentials."""
    import msgspec

    grants, now = _access(target).grants(), time.time()
    if output == "json":
        show_json([msgspec.to_builtins(each) | {"state": each.state(now)} for each in grants])
        return
    rows = [
        (
            *(each.id, each.role, each.name or "-", each.state(now), moment(each.created_at)),
            "never" if each.expires_at is None else moment(each.expires_at),
        )
        for each in grants
    ]
    show(table(("ID", "ROLE", "NAME", "STATE", "CREATED", "EXPIRES"), rows) if rows else ["No tokens."])


def revoke_token(
    which: Annotated[str, argument("ID_OR_NAME", "Or a node's name, or the token itself.")],
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Revoke a token or a node's credential, at once."""
    from reconciler.model.people import is_name
    from reconciler.wire.join import is_node_name
    from reconciler.wire.tokens import Token

    if which.startswith("rcn1."):
        which = Token.parse(which).id
    if not (is_name(which) or is_node_name(which)):
        raise ReconcilerError(f"{which!r} is neither an id nor a name", "See `reconciler token list`.")
    grant = _access(target).revoke(which)
    if grant.role == "node":
        text = f"Revoked the credential of node {grant.name}. It is now silent, and its name is free."
    else:
        stay = " The nodes that joined with it stay." if grant.role == "agent" else ""
        text = f"Revoked the {grant.role} token {grant.id}.{stay}"
    show_outcome(grant, output, text)


def set_secret(
    secret: _Secret,
    project: _Project = "",
    from_file: Annotated[Path | None, flag("--from-file FILE", "Instead of standard input.")] = None,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Store a project's secret, read from standard input or a file, less one final line break.

    With neither --server nor --state-dir, it is for a `serve` on this machine with its default state folder.
    For the local back end, give as --state-dir the folder that `reconciler status` shows.
    """
    from reconciler.store.access import check_secret

    project, name = _project_and_name(secret, project)
    access = _access(target)
    access.set_secret(project, name, check_secret(_read_value(from_file)))
    place = "" if target.server or target.kubernetes else f" in {_folder(target)}"
    text = f"Stored {project}/{name}{place}. Jobs get it when they next start."
    show_outcome({"project": project, "name": name}, output, text)


def list_secrets(project: _Project = "", output: Output = "text", *, target: TargetFlags) -> None:
    """List the secrets' names."""
    secrets = [each for each in _access(target).secrets() if project in ("", each.project)]
    rows = [(f"{each.project}/{each.name}", moment(each.updated_at)) for each in secrets]
    show_result(secrets, output, lambda _: table(("SECRET", "UPDATED"), rows) if rows else ["No secrets."])


def delete_secret(
    secret: _Secret, project: _Project = "", output: Output = "text", *, target: TargetFlags
) -> None:
    """Delete a secret. Running jobs keep the value that they were given."""
    project, name = _project_and_name(secret, project)
    _access(target).delete_secret(project, name)
    show_outcome({"project": project, "name": name}, output, f"Deleted {project}/{name}.")


TOKEN: dict[str, Callable[..., None]] = {"create": create_token, "list": list_tokens, "revoke": revoke_token}
SECRET: dict[str, Callable[..., None]] = {"set": set_secret, "list": list_secrets, "delete": delete_secret}


def _access(target: TargetFlags) -> "AccessStore | RemoteAccess":
    if cluster := target.cluster():
        from reconciler.backends.kubernetes.access import ClusterAccess
        from reconciler.server.tls import fingerprint

        return ClusterAccess(cluster.api(), fingerprint)
    if target.server:
        from reconciler.client.access import RemoteAccess

        return RemoteAccess(target.server, target.token)
    from reconciler.store.access import AccessStore

    return AccessStore(_folder(target))


def _folder(target: TargetFlags) -> Path:
    from reconciler.store.folders import default_server_dir

    return target.state_dir or default_server_dir()


def _project_and_name(secret: str, project: str) -> tuple[str, str]:
    from reconciler.store.access import check_name

    if "=" in secret:
        raise ReconcilerError(
            "a secret's value doesn't go on the command line, where others can see it",
            "Pipe it in, or give --from-file.",
        )
    named, _, name = secret.rpartition("/")
    if not (named or project) or (named and project and named != project):
        raise ReconcilerError("a secret belongs to one project", "Write PROJECT/NAME, or NAME -p PROJECT.")
    check_name(named or project, "project")
    check_name(name, "secret")
    return named or project, name


def _read_value(path: Path | None) -> bytes:
    from getpass import getpass

    from reconciler.wire.access import LARGEST_SECRET

    enough = LARGEST_SECRET + len(b"\r\n") + 1
    try:
        if path:
            with path.open("rb") as file:
                value = file.read(enough)
        elif sys.stdin and sys.stdin.isatty():
            return getpass("Value (not shown): ").encode(errors="surrogateescape")
        else:
            value = sys.stdin.buffer.read(enough) if sys.stdin else b""
    except OSError as error:
        raise ReconcilerError(f"can't read {path or 'standard input'}: {error.strerror}") from error
    except EOFError:
        return b""
    return value[:-2] if value.endswith(b"\r\n") else value.removesuffix(b"\n")
