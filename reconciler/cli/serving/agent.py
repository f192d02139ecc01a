"""`agent run`: merges its flags with its config file, checks them, and starts the agent."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from reconciler.cli.common.options import flag
from reconciler.model.errors import ReconcilerError

if TYPE_CHECKING:
    from reconciler.agent.settings import AgentSettings
    from reconciler.client.agent_process import AgentOptions

_permission_flag = partial(flag, rich_help_panel="What jobs may do on this machine")
_HOST = re.compile(r"[A-Za-z0-9:][A-Za-z0-9_.:%-]{0,252}")


def run(
    server: Annotated[
        str | None, flag("--server URL", "As `reconciler serve` prints it.", envvar="RECONCILER_SERVER")
    ] = None,
    token: Annotated[
        str | None,
        flag(
            "--token TOKEN",
            "From `token create --role agent`. Only the first start needs it.",
            envvar="RECONCILER_TOKEN",
        ),
    ] = None,
    state_dir: Annotated[
        Path | None, flag("--state-dir DIR", "For its credential, and its jobs' folders and logs.")
    ] = None,
    name: Annotated[str | None, flag("--name NAME", "The node's name. By default, the host's.")] = None,
    labels: Annotated[list[str] | None, flag("--labels K=V,…", "Labels to report.")] = None,
    config_file: Annotated[
        Path | None, flag("--config-file FILE", "YAML with these flags' names as keys. Flags win.")
    ] = None,
    simulate: Annotated[
        Path | None, flag("--simulate FILE", "Take the hardware from a SimulatedNode in this file.")
    ] = None,
    address: Annotated[
        str | None,
        flag(
            "--address HOST", "Where other nodes reach this one. By default, its address toward the server."
        ),
    ] = None,
    default_user: Annotated[
        str | None,
        _permission_flag(
            "--default-user USER", "Whom a root agent runs jobs with no `runAs` as. By default, `nobody`."
        ),
    ] = None,
    allow_root: Annotated[
        bool | None, _permission_flag("--allow-root/--no-allow-root", "Obey `runAs: root`.")
    ] = None,
    container_runtime: Annotated[
        str | None,
        _permission_flag("--container-runtime NAME", "auto (the default), podman, docker or none."),
    ] = None,
    allow_mount: Annotated[
        list[str] | None,
        _permission_flag(
            "--allow-mount PATH", "Containers may mount this path and what is below it. Repeatable."
        ),
    ] = None,
    pass_env: Annotated[
        list[str] | None,
        _permission_flag("--pass-env NAME", "Jobs inherit this variable of the agent's. Repeatable."),
    ] = None,
) -> None:
    """Join a server, and run what it assigns to this machine. Jobs carry on when the agent stops."""
    # Under the keys that a config file uses, so that the two can be merged.
    flags = {key.replace("_", "-"): value for key, value in locals().items() if value not in (None, [])}
    if token:
        _restart_without(token)
    from reconciler.cli.serving.log_output import log_to_terminal
    from reconciler.client.agent_process import run_agent

    options = _options(flags)
    log_to_terminal(keep_line_breaks=False)
    run_agent(options)


def _restart_without(token: str) -> None:
    """Any job on this machine can read the agent's command line, so move the token to the environment."""
    arguments = list(sys.orig_argv)
    for at, argument in reversed(list(enumerate(arguments))):
        if argument == f"--token={token}":
            del arguments[at]
        elif arguments[at : at + 2] == ["--token", token]:
            del arguments[at : at + 2]
    if arguments != sys.orig_argv and sys.executable:
        os.execve(sys.executable, [sys.executable, *arguments[1:]], os.environ | {"RECONCILER_TOKEN": token})


def _options(flags: dict[str, Any]) -> "AgentOptions":
    from reconciler.client.agent_process import AgentOptions
    from reconciler.repo.agent_files import parse_labels, read_config, read_simulated
    from reconciler.wire.tokens import Token

    labels, config_file = flags.pop("labels", ()), flags.pop("config-file", None)
    given: dict[str, Any] = (read_config(config_file) if config_file else {}) | flags
    if not given.get("server"):
        raise ReconcilerError("an agent needs a server", "Give --server the address that `serve` prints.")
    if (address := given.get("address")) and not _HOST.fullmatch(address):
        raise ReconcilerError(f"--address {address!r} is not a host name or an IP address")
    name, machine = given.get("name"), None
    if given.get("simulate"):
        name, machine = read_simulated(given["simulate"], name)
    return AgentOptions(
        server=given["server"],
        token=Token.parse(given["token"]) if given.get("token") else None,
        state_dir=given.get("state-dir"),
        name=name,
        labels=(machine.labels if machine else {}) | given.get("labels", {}) | parse_labels(labels),
        simulated=machine,
        address=address,
        settings=_settings(given),
    )


def _settings(given: dict[str, Any]) -> "AgentSettings":
    import pwd

    from reconciler.agent.settings import AgentSettings, ContainerRuntime

    usual = AgentSettings()
    settings = AgentSettings(
        allow_root=given.get("allow-root", usual.allow_root),
        default_user=given.get("default-user", usual.default_user),
        container_runtime=given.get("container-runtime", usual.container_runtime),
        allowed_mounts=tuple(given.get("allow-mount", ())),
        pass_env=tuple(given.get("pass-env", ())),
    )
    if settings.container_runtime not in (runtimes := get_args(ContainerRuntime)):
        hint = f"Write one of {', '.join(runtimes)}."
        raise ReconcilerError(f"{settings.container_runtime!r} is not a container runtime", hint)
    if relative := [path for path in settings.allowed_mounts if not path.startswith("/")]:
        raise ReconcilerError(f"--allow-mount {relative[0]!r} is not an absolute path", "Start it with a /.")
    if any("=" in name or name.startswith("RECONCILER_") for name in settings.pass_env):
        raise ReconcilerError(
            "--pass-env takes a variable's name alone, and none that starts with RECONCILER_"
        )
    if "default-user" in given:
        try:
            uid = pwd.getpwnam(settings.default_user).pw_uid
        except KeyError:
            raise ReconcilerError(f"this machine has no user {settings.default_user!r}") from None
        if uid == 0:
            hint = "A job runs as root only with `runAs: root` in its project, and --allow-root."
            raise ReconcilerError("--default-user can't be root", hint)
        if os.geteuid() not in (0, uid):
            raise ReconcilerError("only an agent that is root can use --default-user", "Leave it out.")
    return settings
