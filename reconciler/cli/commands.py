"""Every command, under its heading in the help. A command's module is imported only when it is needed."""

from importlib import import_module
from typing import Annotated

import typer

from reconciler import installed_version
from reconciler.cli.errors import explained
from reconciler.cli.help_pages import Command, Group
from reconciler.cli.output import show
from reconciler.cli.targets import targeted

# By name, where its function is in this package. A group has a function named for its one verb, or a dict.
SECTIONS: dict[str, dict[str, str]] = {
    "Write the repo": {
        "init": "starting.init",
        "import": "importing.import_repo",
        "submit": "editing.submit",
        "delete": "editing.delete",
        "prune": "editing.prune",
        "schema": "checking.schema",
    },
    "Review a change": {
        "validate": "checking.validate",
        "plan": "planning.plan",
        "simulate": "replay.simulate",
        "comment": "starting.comment",
    },
    "Change the cluster": {
        "apply": "applying.apply",
        "serve": "serving.serve",
        "cordon": "applying.cordon",
        "uncordon": "applying.uncordon",
        "down": "applying.down",
    },
    "Look at the cluster": {
        "status": "reading.status",
        "jobs": "reading.jobs",
        "logs": "reading.logs",
        "explain": "reading.explain",
        "nodes": "reading.nodes",
        "pools": "reading.pools",
        "labels": "reading.labels",
        "events": "reading.events",
        "usage": "usage.usage",
        "snapshot": "reading.snapshot",
        "history": "replay.history",
    },
    "Machines, access and backups": {
        "agent": "agent.run",
        "token": "access.TOKEN",
        "secret": "access.SECRET",
        "backup": "backups.backup",
        "restore": "backups.restore",
    },
}

_GROUP_SUMMARIES = {
    "agent": "Make this machine a node of a server's cluster.",
    "token": "Say who may use a server, and which machines may join it.",
    "secret": "Keep the values that jobs get as `secrets`.",
}


def _show_version(asked: bool) -> None:
    if asked:
        show([f"reconciler {installed_version()}"])
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run a GPU cluster from a git repo. Its node pools, projects and jobs are YAML files, and the
    cluster is made to match them.

    \b
    To try it on this machine, with no GPU:
      reconciler init my-lab && cd my-lab
      reconciler plan
      reconciler apply --wait
    """


def app_with(only: str) -> typer.Typer:
    app = typer.Typer(
        cls=Group,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        epilog="`reconciler COMMAND --help` shows a command's options.",
    )
    app.callback()(_top)
    places = {name: (heading, place) for heading, each in SECTIONS.items() for name, place in each.items()}
    for name in [] if only == "--version" else [only] if only in places else places:
        _add(app, name, *places[name])
    return app


def _add(app: typer.Typer, name: str, heading: str, place: str) -> None:
    module, _, attribute = place.partition(".")
    found = getattr(import_module(f"{__package__}.{module}"), attribute)
    if name not in _GROUP_SUMMARIES:
        app.command(name, cls=Command, rich_help_panel=heading)(explained(targeted(found)))
        return
    group = typer.Typer(cls=Group, no_args_is_help=True, help=_GROUP_SUMMARIES[name])
    for verb, command in (found if isinstance(found, dict) else {attribute: found}).items():
        group.command(verb, cls=Command)(explained(targeted(command)))
    app.add_typer(group, name=name, rich_help_panel=heading)
