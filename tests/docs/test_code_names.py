"""The pages for contributors name only files and classes that exist, and the map of the code is complete."""

import importlib
import re

import pytest

from tests.support.cli import PROJECT
from tests.support.manual import DOCS, code_spans

SOURCE = PROJECT / "reconciler"
ARCHITECTURE = DOCS / "architecture.md"
CONTRIBUTOR_PAGES = [PROJECT / "CONTRIBUTING.md", ARCHITECTURE, DOCS / "testing.md"]
PATH = re.compile(r"\w[\w/-]*(/|\.(py|md|yaml|toml))")
PYTHON_NAME = re.compile(r"([A-Z][a-z]+)+|[A-Z]{2,}|[a-z]*(_[a-z]+)+")


def paths_in(page):
    """Each path with the files that it may mean. Under a package's heading, it is relative to that package."""
    for heading, span in code_spans(page):
        if PATH.fullmatch(span):
            roots = [SOURCE / heading] if (SOURCE / heading).is_dir() else [SOURCE, PROJECT]
            yield span, [root / span for root in roots]


@pytest.mark.parametrize("page", CONTRIBUTOR_PAGES, ids=lambda page: page.name)
def test_paths_exist(page):
    found = list(paths_in(page))
    assert found
    assert [span for span, meanings in found if not any(each.exists() for each in meanings)] == []


@pytest.mark.parametrize("page", CONTRIBUTOR_PAGES[:2], ids=lambda page: page.name)
def test_classes_functions_and_constants_exist(page):
    source = "".join(path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    defined = {*re.findall(r"^(?:class |def )?(\w+)", source, re.MULTILINE), "None", "False"}
    named = {span for _, span in code_spans(page) if PYTHON_NAME.fullmatch(span)}
    assert named
    assert named - defined == set()


def test_the_map_has_every_package():
    shown = {SOURCE / heading for heading, _ in code_spans(ARCHITECTURE)}
    shown |= {each for _, meanings in paths_in(ARCHITECTURE) for each in meanings}
    assert {each.parent for each in SOURCE.glob("*/**/__init__.py")} - shown == set()


def test_every_stored_format_is_listed_with_its_version():
    rows = re.findall(r"^\|[^|]*\| `(\S+)\.py` \| (\d+) \|", ARCHITECTURE.read_text(encoding="utf-8"), re.M)
    declared = {
        path.relative_to(SOURCE).with_suffix("").as_posix()
        for path in SOURCE.rglob("*.py")
        if re.search(r"^FORMAT = \w+Format\(", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert {path: int(version) for path, version in rows} == {
        path: importlib.import_module(f"reconciler.{path.replace('/', '.')}").FORMAT.version
        for path in declared
    }
