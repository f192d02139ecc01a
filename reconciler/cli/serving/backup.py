"""`backup` and `restore`, on the machine that holds the state."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from reconciler.cli.common.options import Output, argument, flag
from reconciler.cli.common.output import show, show_json, show_outcome
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import counted, first_few
from reconciler.render.text import moment

if TYPE_CHECKING:
    from reconciler.backends.backups import BackupManifest

_StateDir = Annotated[
    Path | None,
    flag(
        "--state-dir DIR",
        "Where the state is kept. By default, where `serve` keeps it.",
        envvar="RECONCILER_STATE_DIR",
    ),
]
# Most commands take these two, so they get a reason rather than "no such option".
_Server = Annotated[str | None, flag("--server", "", hidden=True)]
_OnKubernetes = Annotated[bool, flag("--kubernetes", "", hidden=True)]


def backup(
    file: Annotated[Path, argument("FILE", "The backup to write, such as lab.tar.gz.")],
    state_dir: _StateDir = None,
    output: Output = "text",
    server: _Server = None,
    kubernetes: _OnKubernetes = False,
) -> None:
    """Copy a server's state, with its tokens, secrets and TLS key, to one file.

    Run it on the server's machine. It is safe while the server runs.
    """
    from reconciler.backends import backups

    folder = _state_folder("backup", state_dir, server, kubernetes)
    manifest = backups.backup(folder, file)
    message = f"Wrote {file} ({', '.join(manifest.files)} of {folder}). Keep it as private as that folder."
    show_outcome(_summary(file, folder, manifest), output, message)


def restore(
    file: Annotated[Path, argument("FILE", "What `reconciler backup` wrote.")],
    keep_tokens: Annotated[
        bool, flag("--keep-tokens", "Bring back its tokens too, even those that were revoked since.")
    ] = False,
    state_dir: _StateDir = None,
    output: Output = "text",
    server: _Server = None,
    kubernetes: _OnKubernetes = False,
) -> None:
    """Put a backup into a state folder that holds no state. Stop the old server first.

    Nodes' credentials come back, and every token is revoked.
    """
    from reconciler.backends import backups
    from reconciler.store.access import AccessStore

    folder = _state_folder("restore", state_dir, server, kubernetes)
    manifest = backups.restore(file, folder, keep_tokens=keep_tokens)
    nodes = [
        each.name for each in AccessStore(folder).grants() if each.role == "node" and not each.revoked_at
    ]
    where = f"--state-dir {shlex.quote(str(folder))}"
    lines = [
        f"Restored the state of {moment(manifest.at)} into {folder}.",
        "Jobs that began since then will be stopped and run again; those submitted since then, forgotten.",
        f"Tokens revoked since then are valid again: check `reconciler token list {where}`."
        if keep_tokens
        else f"Every token is revoked. To get in: `reconciler token create --role admin {where}`.",
    ]
    if nodes:
        lines.append(
            f"The credentials of {counted(len(nodes), 'node')} are valid: {first_few(nodes, 8)}. If you have revoked"
            f" one since, do so again before you start the server: `reconciler token revoke NODE {where}`."
        )
    show(lines, error=output == "json")
    if output == "json":
        show_json(_summary(file, folder, manifest))


def _state_folder(command: str, state_dir: Path | None, server: str | None, kubernetes: bool) -> Path:
    from reconciler.store.folders import default_server_dir

    if kubernetes:
        raise ReconcilerError(
            f"on Kubernetes the state is in the cluster, so `{command}` doesn't apply",
            "Back up the namespace's ConfigMaps and Secrets together, with the rest of the cluster.",
        )
    if server is not None:
        raise ReconcilerError(
            f"`{command}` takes no --server: a backup holds every secret and the TLS key, which no route carries",
            "Run it on the server's machine, with the server's --state-dir.",
        )
    return state_dir or default_server_dir()


def _summary(file: Path, folder: Path, manifest: "BackupManifest") -> dict[str, object]:
    found = {"cluster": manifest.cluster, "at": manifest.at, "files": manifest.files}
    return {"file": str(file), "stateDir": str(folder)} | found
