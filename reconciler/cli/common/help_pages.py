"""Help as plain text under headings. Typer shows headings only with Rich, which doubles the start-up time."""

import re
from collections.abc import Iterable
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

from reconciler.render.text import grouped


class PlainCommand(TyperCommand):
    """Arguments go by their names alone. Typer's own are like `{JOB}` and `JOB <list[str]>`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_usage(each) for each in self.params if isinstance(each, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = []
        for each in self.get_params(ctx):
            if row := each.get_help_record(ctx):
                typed = (
                    _name(each) if isinstance(each, TyperArgument) else row[0].replace("<str>", _name(each))
                )
                rows.append((_heading(each, f"{each.param_type_name.title()}s"), (typed, row[1])))
        _write(formatter, rows)


class PlainGroup(TyperGroup):
    """Lists the commands under their headings, each with its first sentence."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        rows = (
            (_heading(each, "Commands"), (name.ljust(width), _first_sentence(each.help or "")))
            for name, each in self.commands.items()
        )
        _write(formatter, rows)


def _name(parameter: Any) -> str:
    return re.sub(r"^\[(.*)\]$", r"\1", parameter.metavar or parameter.name.upper())


def _usage(argument: Any) -> str:
    name = _name(argument) + "..." * (argument.nargs == -1)
    return name if argument.required else f"[{name}]"


def _heading(item: object, otherwise: str) -> str:
    heading = getattr(item, "rich_help_panel", None)
    return heading if isinstance(heading, str) else otherwise


def _first_sentence(text: str) -> str:
    return " ".join(text.split()).partition(". ")[0].removesuffix(".") + "."


def _write(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    for heading, section in grouped(rows).items():
        with formatter.section(heading):
            formatter.write_dl(section)
