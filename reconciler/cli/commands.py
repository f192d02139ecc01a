"""Every command, under its heading in the help. A command's module is imported only when it is needed."""

from importlib import import_module
from typing import Annotated

import typer

from reconciler.cli.common.errors import with_error_output
from reconciler.cli.common.help_pages import PlainCommand, PlainGroup
from reconciler.cli.common.output import show
from reconciler.cli.common.target_flags import with_target_flags
from reconciler.wire.release import installed_version

# Each command's function, as a path in this package. For a group: a dict of verbs, or its only verb's function.
SECTIONS: dict[str, dict[str, str]] = {
    "Run a job": {
        "run": "running.run.run",
        "wait": "running.run.wait",
        "cancel": "running.changes.cancel",
        "retry": "running.changes.retry",
        "exec": "inside.commands.exec_command",
        "port-forward": "inside.commands.port_forward",
        "cp": "inside.commands.cp",
    },
    "Write the repo": {
        "init": "authoring.init.init",
        "import": "authoring.import_cluster.import_repo",
        "submit": "authoring.edit_jobs.submit",
        "delete": "authoring.edit_jobs.delete",
        "prune": "authoring.edit_jobs.prune",
        "schema": "authoring.validate.schema",
    },
    "Review a change": {
        "validate": "authoring.validate.validate",
        "plan": "applying.plan.plan",
        "simulate": "inspecting.simulate.simulate",
        "comment": "authoring.init.comment",
    },
    "Change the cluster": {
        "apply": "applying.apply.apply",
        "serve": "serving.serve.serve",
        "cordon": "applying.apply.cordon",
        "uncordon": "applying.apply.uncordon",
        "clear-fault": "applying.housekeeping.clear_fault",
        "forget": "applying.housekeeping.forget",
        "gc": "applying.housekeeping.gc",
        "down": "applying.apply.down",
    },
    "Look at the cluster": {
        "status": "inspecting.reads.status",
        "jobs": "inspecting.reads.jobs",
        "top": "inspecting.reads.top",
        "logs": "inspecting.reads.logs",
        "explain": "inspecting.reads.explain",
        "nodes": "inspecting.reads.nodes",
        "pools": "inspecting.reads.pools",
        "labels": "inspecting.reads.labels",
        "events": "inspecting.reads.events",
        "usage": "inspecting.reads.usage",
        "snapshot": "inspecting.reads.snapshot",
        "history": "inspecting.simulate.history",
    },
    "Machines, access and backups": {
        "login": "serving.login.login",
        "logout": "serving.login.logout",
        "whoami": "serving.login.whoami",
        "agent": "serving.agent.run",
        "token": "serving.access.TOKEN",
        "secret": "serving.access.SECRET",
        "backup": "serving.backup.backup",
        "restore": "serving.backup.restore",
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


def build_app(only: str = "") -> typer.Typer:
    """With every command, unless `only` is the name of one."""
    app = typer.Typer(
        cls=PlainGroup,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        epilog="`reconciler COMMAND --help` shows a command's options.",
    )
    app.callback()(_top)
    paths = {name: (heading, path) for heading, each in SECTIONS.items() for name, path in each.items()}
    for name in [] if only == "--version" else [only] if only in paths else paths:
        _add(app, name, *paths[name])
    return app


def _add(app: typer.Typer, name: str, heading: str, path: str) -> None:
    module, _, attribute = path.rpartition(".")
    found = getattr(import_module(f"{__package__}.{module}"), attribute)
    if name not in _GROUP_SUMMARIES:
        # What follows the program's name is the program's: `run python train.py -d data` doesn't detach.
        settings = {"allow_interspersed_args": name != "run"}
        app.command(name, cls=PlainCommand, rich_help_panel=heading, context_settings=settings)(
            with_error_output(with_target_flags(found))
        )
        return
    group = typer.Typer(cls=PlainGroup, no_args_is_help=True, help=_GROUP_SUMMARIES[name])
    for verb, command in (found if isinstance(found, dict) else {attribute: found}).items():
        group.command(verb, cls=PlainCommand)(with_error_output(with_target_flags(command)))
    app.add_typer(group, name=name, rich_help_panel=heading)
