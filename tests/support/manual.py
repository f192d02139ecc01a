"""Reads the pages at the top and in docs/ as GitHub renders them."""

import re
from itertools import pairwise
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support.cli import PROJECT

README = PROJECT / "README.md"
DOCS = PROJECT / "docs"
PAGES = sorted([*PROJECT.glob("*.md"), *DOCS.rglob("*.md")])


class Block(NamedTuple):
    language: str
    text: str
    lines: list[int]  # from the opening fence to after the closing one, counted from 0
    directive: str  # from `<!-- test: DIRECTIVE -->` just above it


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    for before, token in pairwise([None, *_tokens(page)]):
        if token.type == "fence":
            directive = before and re.fullmatch(r"<!-- test: (.*) -->\n", before.content)
            yield Block(token.info, token.content, token.map, directive[1] if directive else "")


def links(page):
    for token in _tokens(page):
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield target


def anchors(page):
    for before, token in pairwise(_tokens(page)):
        if before.type == "heading_open":
            title = "".join(child.content for child in token.children)
            yield re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def code_spans(page):
    """Each piece of inline code, with the heading that it is under."""
    heading = ""
    for before, token in pairwise(_tokens(page)):
        if before.type == "heading_open":
            heading = token.content
        yield from ((heading, each.content) for each in token.children or () if each.type == "code_inline")
