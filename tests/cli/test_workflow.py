import shutil
from contextlib import closing

import pytest
import yaml

from reconciler.render.plan_markdown import MARKER
from tests.support.cli import need
from tests.support.fleet import LiveFleet
from tests.support.forge import READ_ONLY_TOKEN, TOKEN, github_env, gitlab_env, running_forge
from tests.support.installing import built_wheel, check
from tests.support.runners import Runner
from tests.support.workloads import line

AWKWARD = """it's "$(touch ran)" `touch ran` $HOME && a: #b"""
BASE = "trunk/$(touch${IFS}ran)"


@pytest.fixture
def forge():
    with running_forge() as forge:
        yield forge


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def first_pull_request(lab, forge, tmp_path_factory, folder):
    """Adds the starter to a repository that has no cluster yet."""
    for path in lab.repo.iterdir():
        path.unlink()
    lab.commit()
    lab.git("branch", "--move", BASE)
    lab.git("switch", "--create", "start")
    (lab.top / AWKWARD).mkdir()
    wheel = shutil.copy(built_wheel(tmp_path_factory), lab.top / AWKWARD)
    lab.run("init", "--name", "lab", "--install-from", wheel, "--", folder)
    lab.commit()
    return Runner(lab, forge, BASE)


def merge_and_branch(lab, name):
    lab.git("branch", "--force", BASE, "HEAD")
    lab.git("switch", "--create", name)


@pytest.mark.parametrize("folder", [".", f"-infra/{AWKWARD}"])
def test_the_workflow_passes_actionlint_and_gives_away_nothing(lab, folder):
    need("actionlint", shutil.which("actionlint"))
    for path in lab.repo.iterdir():
        path.unlink()
    lab.commit()
    lab.run("init", "--name", "010", "--install-from", AWKWARD, "--", folder)
    [file] = lab.repo.glob(".github/workflows/*.yml")
    check("actionlint", file, cwd=lab.repo)
    workflow = yaml.load(file.read_text(), yaml.BaseLoader)
    steps = workflow["jobs"]["plan"]["steps"]
    assert workflow["on"] == ["pull_request", "merge_group"]
    assert workflow["permissions"] == {"contents": "read", "pull-requests": "write"}
    assert workflow["env"]["INSTALL_FROM"] == AWKWARD
    assert steps[0]["with"] == {"fetch-depth": "0", "persist-credentials": "false"}
    assert not any("${{" in step.get("run", "") for step in steps)
    assert file.read_text().count("secrets.") == 1
    assert [step["name"] for step in steps if "secrets." in str(step)] == ["Plan"]


def test_github_keeps_one_comment_through_a_pull_request(lab, forge, tmp_path_factory):
    runner = first_pull_request(lab, forge, tmp_path_factory, ".")
    run = runner.github()
    assert not run.failed, run.log
    assert forge.writes() == ["POST"]
    assert forge.bodies()[0].startswith(f"{MARKER}\n")
    assert "research/hello" in forge.bodies()[0]

    edit(lab.repo / "projects.yaml", "quota:", "qouta:")
    lab.commit()
    run = runner.github()
    assert run.failed == ["Validate", "Plan"], run.log
    assert "::error file=projects.yaml,line=7," in run.log
    assert forge.writes() == ["POST", "PATCH"]
    [body] = forge.bodies()
    assert "## No plan" in body
    assert "research/hello" not in body

    assert runner.github(queue=True).failed == ["Validate", "Plan"]

    edit(lab.repo / "projects.yaml", "qouta:", "quota:")
    lab.commit()
    run = runner.github(queue=True)
    assert not run.failed, run.log
    assert "research/hello" in run.plan
    run = runner.github(fork=True)
    assert not run.failed, run.log
    assert "research/hello" in run.plan
    assert forge.writes() == ["POST", "PATCH", "PATCH"]
    assert forge.bodies() == [body]
    assert not list(lab.top.rglob("ran"))


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_a_cluster_in_a_subfolder_is_planned_against_its_snapshot(lab, forge, tmp_path_factory, service):
    name = f"-infra/{AWKWARD}"
    folder = lab.repo / name
    run_ci = getattr(first_pull_request(lab, forge, tmp_path_factory, name), service)
    lab.run("plan", folder, "--after", folder / "snapshot.json")
    lab.commit()

    merge_and_branch(lab, "elsewhere")
    (lab.repo / "notes.txt").write_text("Nothing to do with the cluster.")
    lab.commit()
    run = run_ci()
    assert not run.failed, run.log
    assert forge.writes() == []

    (folder / "jobs/research/hello.yaml").unlink()
    edit(folder / "projects.yaml", "quota:", "weight: 3\n  quota:")
    is_broken = service == "github"
    (folder / "history.jsonl").write_text("nonsense" if is_broken else line("research/old", 0, 60))
    lab.commit()
    run = run_ci()
    assert not run.failed, run.log
    [body] = forge.bodies()
    assert "research/hello" in body
    assert "snapshot" in body
    assert ("The simulation failed" if is_broken else "The change played 1 job") in body
    assert not list(lab.top.rglob("ran"))


def test_ci_plans_against_the_server_and_a_fork_offline(forge, tmp_path, tmp_path_factory):
    with closing(LiveFleet(tmp_path)) as fleet:
        del fleet.env["RECONCILER_TOKEN"]
        runner = first_pull_request(fleet, forge, tmp_path_factory, ".")
        fleet.serve(fleet.repo, "--local").says("is applied")
        runner.server, runner.token = fleet.url, fleet.token("plan")
        merge_and_branch(fleet, "more-weight")
        edit(fleet.repo / "projects.yaml", "quota:", "weight: 3\n  quota:")
        fleet.commit()
        for run_ci in (runner.github, runner.gitlab):
            run, forked = run_ci(), run_ci(fork=True)
            assert not run.failed + forked.failed, run.log + forked.log
            assert fleet.url in run.plan
            assert "offline" not in run.plan.lower()
            assert "offline" in forked.plan.lower()
            assert "The change played 1 job" in run.plan
            assert "imulation" not in forked.plan
            assert runner.token not in run.log + run.plan


def test_gitlab_keeps_one_comment_through_a_merge_request(lab, forge, tmp_path_factory):
    runner = first_pull_request(lab, forge, tmp_path_factory, ".")
    run = runner.gitlab()
    assert not run.failed, run.log
    assert "research/hello" in forge.bodies()[0]

    run = runner.gitlab(fork=True)
    assert not run.failed, run.log
    assert "research/hello" in run.plan
    assert forge.writes() == ["POST"]

    edit(lab.repo / "projects.yaml", "quota:", "qouta:")
    lab.commit()
    run = runner.gitlab(branch_pipeline=True)
    assert run.failed, run.log
    assert "projects.yaml:7" in run.log
    assert forge.writes() == ["POST", "PUT"]
    [body] = forge.bodies()
    assert "## No plan" in body
    assert not list(lab.top.rglob("ran"))


def post(lab, text, *options, status=0):
    (lab.top / "plan.md").write_text(f"{MARKER}\n{text}\n")
    return lab.json("comment", lab.top / "plan.md", *options, status=status)


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_only_our_own_comment_is_updated_on_whatever_page(lab, forge, service):
    lab.env |= github_env(forge, lab.top) if service == "github" else gitlab_env(forge)
    lab.env |= {"GITHUB_TOKEN": TOKEN, "RECONCILER_GITLAB_TOKEN": TOKEN}
    assert post(lab, "other cluster", "--key", "other") == {"comment": "created"}
    bot, body = forge.comments[0]
    forge.comments += [("someone", body.replace("other", "plan")), (bot, "Coverage: 90%")] * 101
    before = list(forge.comments)
    assert post(lab, "first") == {"comment": "created"}
    assert post(lab, 'second "é" \\n', "--no-create") == {"comment": "updated"}
    assert post(lab, 'second "é" \\n') == {"comment": "unchanged"}
    assert forge.comments == [*before, (bot, f'{MARKER}\n<!-- key: plan -->\nsecond "é" \\n')]


@pytest.mark.parametrize(
    ("token", "broken", "cause"),
    [
        (READ_ONLY_TOKEN, None, "answered 403"),  # on a branch of our own, that is a fault
        (TOKEN, 502, "answered 502"),
        (TOKEN, 302, "answered 302"),
        (TOKEN, 200, "failed"),
        ("", None, "GITHUB_TOKEN is not set"),
        (f"{TOKEN}\nX: y", None, "GITHUB_TOKEN is malformed"),
    ],
)
def test_a_comment_that_fails_says_why_and_keeps_the_token(lab, forge, token, broken, cause):
    lab.env |= github_env(forge, lab.top) | {"GITHUB_TOKEN": token}
    forge.broken = broken
    error = post(lab, "plan", status=1)
    assert cause in error["error"]
    assert "may-" not in str(error)
    assert forge.comments == []
    assert ("GET", "/elsewhere") not in forge.requests


def test_only_a_plan_is_posted(lab, forge):
    lab.env |= github_env(forge, lab.top) | {"GITHUB_TOKEN": TOKEN}
    assert "is not a plan" in lab.run("comment", "cluster.yaml", status=1).stderr
    assert forge.requests == []
