"""Markdown in which users' text stays text, and that keeps within a size."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from reconciler.render.text import clean

_LONGEST_VALUE = 300


def code(text: str) -> str:
    """A code span: inside one, GitHub renders no link, mention, emoji or HTML."""
    text = clean(text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…")
    # A table is cut at pipes before spans are read, and an HTML-minded parser would look for these tags.
    text = text.replace("|", "¦").replace("<!", "<\u200b!").replace("</", "<\u200b/")
    text = re.sub(r"<(?=[A-Za-z?])", "<\u200b", text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if text.startswith("`") or text.endswith("`") else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text.strip() else ""


def sentence(text: str) -> str:
    """One of our messages, which may quote anything."""
    return code(text.replace("`", "'"))


@dataclass
class MarkdownBlock:
    """A titled list of texts, or a table of rows by column. It can be cut short, and then says by how much."""

    title: str
    rows: Sequence[str] | Sequence[dict[str, str]]
    noun: str
    folded: bool = False
    lists_all: str = "reconciler plan --full"

    def render(self, most: int) -> str:
        lines = [f"- {each}" if isinstance(each, str) else _row(each.values()) for each in self.rows[:most]]
        if most and isinstance(columns := self.rows[0], dict):
            lines = [_row(columns), _row("---" for _ in columns), *lines]
        if len(self.rows) > most:
            left_out = f"{len(self.rows) - most:,} more {self.noun} left out"
            lines += ["", f"_{left_out}; `{self.lists_all}` lists all._"]
        body = "\n".join(lines)
        if self.folded:
            return f"<details><summary>{self.title} ({len(self.rows):,})</summary>\n\n{body}\n\n</details>"
        return f"**{self.title}**\n\n{body}"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def within(limit: int, parts: Sequence[str | MarkdownBlock], most_unfolded: int) -> str:
    """Folded blocks are cut to a quarter of the others' rows before those lose any."""
    most = 4 * max((len(part.rows) for part in parts if isinstance(part, MarkdownBlock)), default=0)
    while True:
        text = "\n\n".join(
            part
            if isinstance(part, str)
            else part.render(most // 4 if part.folded else min(most, most_unfolded))
            for part in parts
            if isinstance(part, str) or part.rows
        )
        if len(text.encode()) < limit or not most:
            return text
        most = min(most * 3 // 4, 4000)
