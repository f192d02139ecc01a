"""Help as plain text under headings. Typer's own has headings only with Rich, which doubles the wait."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = (
            (_heading(each, f"{each.param_type_name.title()}s"), each.get_help_record(ctx))
            for each in self.get_params(ctx)
        )
        _write(formatter, ((heading, row) for heading, row in rows if row))


class Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        rows = (
            (_heading(each, "Commands"), (name.ljust(width), _first_sentence(each.help or "")))
            for name, each in self.commands.items()
        )
        _write(formatter, rows)


def _heading(item: object, otherwise: str) -> str:
    heading = getattr(item, "rich_help_panel", None)
    return heading if isinstance(heading, str) else otherwise


def _first_sentence(text: str) -> str:
    return " ".join(text.split()).partition(". ")[0].removesuffix(".") + "."


def _write(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    sections = defaultdict(list)
    for heading, row in rows:
        sections[heading].append(row)
    for heading, section in sections.items():
        with formatter.section(heading):
            formatter.write_dl(section)
