"""The `reconciler` command. Each command imports what it needs when it runs, to keep start-up short."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from reconciler.cli import (
    access,
    agent,
    applying,
    backups,
    checking,
    editing,
    importing,
    planning,
    reading,
    replay,
    serving,
    starting,
    usage,
)
from reconciler.cli.errors import explained
from reconciler.cli.output import Failed, show
from reconciler.cli.targets import targeted

_CHANGE, _LOOK, _WRITE = "Change the cluster", "Look at it", "Write the repo"

COMMANDS: list[tuple[str, str, Callable[..., None]]] = [
    (_CHANGE, "validate", checking.validate),
    (_CHANGE, "plan", planning.plan),
    (_CHANGE, "apply", applying.apply),
    (_CHANGE, "serve", serving.serve),
    (_CHANGE, "cordon", applying.cordon),
    (_CHANGE, "uncordon", applying.uncordon),
    (_CHANGE, "backup", backups.backup),
    (_CHANGE, "restore", backups.restore),
    (_CHANGE, "down", applying.down),
    (_LOOK, "status", reading.status),
    (_LOOK, "jobs", reading.jobs),
    (_LOOK, "logs", reading.logs),
    (_LOOK, "explain", reading.explain),
    (_LOOK, "nodes", reading.nodes),
    (_LOOK, "pools", reading.pools),
    (_LOOK, "labels", reading.labels),
    (_LOOK, "events", reading.events),
    (_LOOK, "usage", usage.usage),
    (_LOOK, "snapshot", reading.snapshot),
    (_LOOK, "history", replay.history),
    (_LOOK, "simulate", replay.simulate),
    (_WRITE, "init", starting.init),
    (_WRITE, "import", importing.import_repo),
    (_WRITE, "submit", editing.submit),
    (_WRITE, "delete", editing.delete),
    (_WRITE, "prune", editing.prune),
    (_WRITE, "schema", checking.schema),
    (_WRITE, "comment", starting.comment),
]

GROUPS: list[tuple[str, str, dict[str, Callable[..., None]]]] = [
    ("agent", "Make this machine a node of a server's cluster.", {"run": agent.run}),
    ("token", "Say who may use a server, and which machines may join it.", access.TOKEN),
    ("secret", "Keep the values that jobs get as `secrets`.", access.SECRET),
]

_USAGE_ERROR = 2  # Typer's; ours is 1, since `plan --detailed-exitcode` means something else by 2


def _show_version(asked: bool) -> None:
    if asked:
        show([f"reconciler {checking.installed_version()}"])
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run a GPU cluster from a git repo."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top)
    for panel, name, command in COMMANDS:
        app.command(name, rich_help_panel=panel)(explained(targeted(command)))
    for name, summary, commands in GROUPS:
        group = typer.Typer(no_args_is_help=True, help=summary)
        for verb, command in commands.items():
            group.command(verb)(explained(targeted(command)))
        app.add_typer(group, name=name, rich_help_panel="Machines and access")
    return app


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        build_app()(prog_name="reconciler")
    except Failed as failure:
        sys.exit(failure.status)
    except SystemExit as ending:
        sys.exit(1 if ending.code == _USAGE_ERROR else ending.code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(1)
