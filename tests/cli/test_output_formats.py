"""Users' text stays text in every kind of report."""

from xml.etree import ElementTree

from markdown_it import MarkdownIt
from sarif.loader import load_sarif_file

from tests.support.cli import doc, job

NASTY = "`` | </details><img src=x> @everyone [a](http://b) <!-- %0A::error::x, **b**"


def broken_repo(lab):
    """In a subfolder of a git repository, with a typing error in a file of an awkward name."""
    inner = lab.repo / "cluster"
    inner.mkdir()
    for path in list(lab.repo.glob("*.yaml")):
        path.rename(inner / path.name)
    text = "apiVersion: reconciler/v1\nkind: Project\nmetadata: {name: c}\nspec:\n  qouta: 1\n"
    (inner / "a,b: 100%.yaml").write_text(text + f'  "{NASTY}\\n::error::y\\e[2J": 1\n')
    lab.commit()


def test_text_shows_the_line_and_the_fix(lab):
    broken_repo(lab)
    text = lab.run("validate", "cluster", status=1).stdout
    assert text.startswith("cluster/a,b: 100%.yaml:5:3: error: ")
    assert "     5 |   qouta: 1\n       |   ^\n  Did you mean 'quota'?" in text
    assert "\x1b" not in text
    assert text.endswith("Not valid: 2 errors, 0 warnings.\n")


def test_annotations_take_one_line_each(lab):
    broken_repo(lab)
    lines = lab.run("validate", "cluster", "-o", "github", status=1).stdout.splitlines()
    assert [line.split("::")[1] for line in lines] == [
        f"error file=cluster/a%2Cb%3A 100%25.yaml,line={line},col=3,title=unknown-field" for line in (5, 6)
    ]
    assert "%250A" in lines[1]


def test_a_sarif_library_reads_our_sarif(lab):
    broken_repo(lab)
    path = lab.top / "report.sarif"
    path.write_text(lab.run("validate", "cluster", "-o", "sarif", status=1).stdout)
    records = load_sarif_file(str(path)).get_records()
    assert [
        (each["Tool"], each["Code"], each["Severity"], each["Location"], each["Line"]) for each in records
    ] == [("reconciler", "unknown-field", "error", "cluster/a%2Cb%3A%20100%25.yaml", line) for line in (5, 6)]


def test_junit_fails_a_case_for_each_error(lab):
    assert ElementTree.fromstring(lab.run("validate", "-o", "junit").stdout).get("failures") == "0"
    broken_repo(lab)
    report = ElementTree.fromstring(lab.run("validate", "cluster", "-o", "junit", status=1).stdout)
    assert report.get("failures") == "2"
    assert "quota" in report.find(".//failure").text


def assert_only_our_markup(comment):
    html = MarkdownIt("commonmark").enable("table").render(comment)
    page = ElementTree.fromstring(f"<page>{html.replace('<br>', '<br/>')}</page>")
    assert not page.findall(".//img") + page.findall(".//a")
    assert any("@everyone" in each.text for each in page.iter("code"))
    for each in page.iter("code"):
        each.text = ""
    assert "@everyone" not in "".join(page.itertext())


def test_values_cannot_break_out_of_the_comment(lab):
    lab.write("jobs", job("a1"))
    lab.commit()
    lab.write("pools", doc("NodePool", "main", nodes=["gpu-*"], labels={"note": NASTY}))
    assert_only_our_markup(lab.run("plan", "--base", "main", "--offline", "-o", "markdown").stdout)


def test_a_repo_that_does_not_load_gets_a_comment_too(lab):
    broken_repo(lab)
    comment = lab.run("plan", "cluster", "--offline", "-o", "markdown", status=1).stdout
    assert comment.startswith("<!-- reconciler-plan -->\n## No plan")
    assert_only_our_markup(comment)
