"""`serve`: checks its flags, and starts the server."""

from pathlib import Path
from typing import Annotated

from reconciler.cli.common.options import StateDir, argument, flag, seconds_of
from reconciler.cli.common.target_flags import Context, Namespace, OnKubernetes, chosen_cluster
from reconciler.model.errors import ReconcilerError


def serve(
    folder: Annotated[
        Path | None, argument("DIR", "A folder to follow. With neither this nor --git, use `apply --server`.")
    ] = None,
    git: Annotated[str | None, flag("--git URL", "A git repository to follow.")] = None,
    branch: Annotated[str | None, flag("--branch B", "Its branch; by default main.")] = None,
    path: Annotated[str, flag("--path P", "The cluster repo's folder within it.")] = "",
    interval: Annotated[str, flag("--interval DURATION", "How often to look for a change.")] = "30s",
    local: Annotated[
        bool, flag("--local", "Run jobs on this machine, as `apply` does, instead of on agents.")
    ] = False,
    kubernetes: OnKubernetes = False,
    context: Context = None,
    namespace: Namespace = None,
    listen: Annotated[str, flag("--listen HOST:PORT", "Port 0 picks a free one.")] = "127.0.0.1:8640",
    tls: Annotated[bool, flag("--tls", "Speak TLS on loopback too, as it does elsewhere.")] = False,
    cert: Annotated[
        Path | None, flag("--tls-cert FILE", "A certificate to use instead of a generated one.")
    ] = None,
    key: Annotated[Path | None, flag("--tls-key FILE", "That certificate's key.")] = None,
    webhook_secret: Annotated[
        str,
        flag(
            "--webhook-secret SECRET",
            "Fetch at once on a webhook signed with this; better set in the environment.",
            envvar="RECONCILER_WEBHOOK_SECRET",
        ),
    ] = "",
    state_dir: StateDir = None,
) -> None:
    """Keep the cluster as the repo says, and serve the API to commands and agents."""
    from reconciler.cli.applying.apply_progress import plain_display
    from reconciler.cli.serving.log_output import log_to_terminal
    from reconciler.server.startup import ServerSettings, run_server

    cluster = chosen_cluster(kubernetes, context, namespace)
    if cluster and local:
        raise ReconcilerError(
            "jobs run on this machine or on Kubernetes, not both", "Leave out one of the flags."
        )
    if folder and git:
        raise ReconcilerError("a server follows a folder or a git repository, not both")
    if not git and (branch or path or webhook_secret):
        raise ReconcilerError("--branch, --path and a webhook secret go with --git", "Give --git URL too.")
    if folder and not folder.is_dir():
        raise ReconcilerError(f"{folder} is not a folder", "To follow a git repository, use --git URL.")
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise ReconcilerError(f"--path {path} leads out of the repository", "Give a folder from its top.")
    if (seconds := seconds_of("--interval", interval)) <= 0:
        raise ReconcilerError("--interval must be more than zero", "Write it like 30s.")
    log_to_terminal(keep_line_breaks=True)
    settings = ServerSettings(
        folder, git, branch or "main", path, seconds, local, listen, tls, cert, key, webhook_secret, state_dir
    )
    with plain_display(False) as display:
        run_server(settings._replace(kubernetes=cluster), lambda progress: display(progress, ""))
