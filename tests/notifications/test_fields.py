"""`notify` in the repo, and `--notify`."""

import pytest

from reconciler.repo.load import load
from tests.support.cli import doc, job


def loaded(lab, **spec):
    lab.write("jobs", job("a", **spec))
    return load(lab.repo)


def test_it_is_no_part_of_the_run_hash(lab):
    plain, told = (loaded(lab, **spec).require().jobs["team-a/a"] for spec in ({}, {"notify": "chat"}))
    assert told.notify and told.run_hash == plain.run_hash


@pytest.mark.parametrize(
    ("notify", "said"),
    [
        ("slack://s3cret/b/c", "secret set"),
        ([{"secret": "s3cret@example.org"}], "secret set"),
        ({"secret": "chat", "events": ["failed"]}, "'failure'"),
        ({"secret": "chat", "events": []}, "nothing would be sent"),
        ({"events": "end"}, "secret is required"),
        ([["chat"]], "expected a map"),
    ],
)
def test_a_mistake_has_a_line_and_a_fix(lab, notify, said):
    lab.write("projects", doc("Project", "team-a", quota=1, notify=notify))
    errors = [each for each in loaded(lab, notify=notify).diagnostics if each.severity == "error"]
    assert sorted(each.file for each in errors) == ["jobs.yaml", "projects.yaml"]
    for each in errors:
        assert each.line > 4 and said in each.message + each.hint and "s3cret" not in each.message


def test_the_flag_writes_the_field_and_refuses_an_address(lab):
    lab.run("submit", "a", "-p", "team-a", "--notify", "mail", "--notify", "chat:end,failure", "--", "true")
    rules = load(lab.repo).require().jobs["team-a/a"].notify
    assert list(map(str, rules)) == ["chat (failure, end)", "mail (failure, displacement, end, idle)"]
    said = lab.run(
        "submit", "b", "-p", "team-a", "--notify", "slack://s3cret/b/c", "--", "true", status=1
    ).stderr
    assert "--notify: an address is a secret" in said and "s3cret" not in said


def test_without_a_server_apply_and_run_say_that_nothing_is_sent(lab):
    lab.write("jobs", job("a", command="true", notify="chat"))
    assert "only while `reconciler serve` runs" in lab.run("apply", "--yes").stdout
    started = lab.run("run", "-d", "-p", "team-a", "--notify", "chat", "--", "true")
    assert "only while `reconciler serve` runs" in started.stderr
