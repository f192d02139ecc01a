"""Every page is in the README's index, its links lead somewhere, and its YAML is valid."""

import textwrap

import pytest
import yaml

from reconciler.repo.load import load
from tests.support.cli import doc, job
from tests.support.manual import PAGES, README, anchors, blocks, links

EXAMPLES = {
    f"{page.name}:{block.lines[0] + 1}": block.text
    for page in PAGES
    for block in blocks(page)
    if block.language == "yaml"
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in (each for each in links(page) if "://" not in each):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {README.parent / link.partition("#")[0] for link in links(README)} == {README}


@pytest.mark.parametrize("text", EXAMPLES.values(), ids=EXAMPLES)
def test_yaml_is_valid(tmp_path, text):
    """An example is whole documents, part of a Job (under `spec:`, or indented), or another program's file."""
    documents = list(yaml.safe_load_all(textwrap.dedent(text)))
    if text.startswith(("spec:", " ")):
        documents = [job("example", **documents[0].get("spec", documents[0]))]
        text = yaml.safe_dump(documents[0])
    if documents[0].get("apiVersion") != "reconciler/v1":
        assert "kind" not in documents[0] or "apiVersion" in documents[0]
        return
    kinds = {each["kind"] for each in documents}
    needed = doc("Cluster", "lab"), doc("Project", "team-a"), doc("Project", "vision")
    around = [each for each in needed if each["kind"] not in kinds]
    (tmp_path / "example.yaml").write_text(text)
    (tmp_path / "around.yaml").write_text(yaml.safe_dump_all(around))
    assert [each for each in load(tmp_path).diagnostics if each.severity == "error"] == []
