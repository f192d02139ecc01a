"""Which part of a revision a server applies, on real files and commits and a predicted cluster."""

import shutil
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from reconciler.backends.agents.backend import AgentsBackend
from reconciler.calendars import CALENDAR
from reconciler.control.applying.plan import review_change
from reconciler.control.authoring.validate import load_change
from reconciler.control.backend_choice import empty_cluster
from reconciler.control.serving.holding_back import RevisionJudge
from reconciler.control.serving.revision_check import RevisionCheck
from reconciler.model.diagnostics import InvalidInput
from reconciler.model.errors import ReconcilerError
from reconciler.model.review import MASS_REMOVAL_TRAILER
from reconciler.repo.load import load
from reconciler.repo.project_faults import sound_part
from reconciler.reports.forecast import forecast
from tests.control.test_controller import running
from tests.support.cli import Workspace, doc, job

ALLOWED = f"On purpose\n\n{MASS_REMOVAL_TRAILER}"


class Server(Workspace):
    """Team a runs eight jobs, and team b two. The project `anywhere` has no paths."""

    def __init__(self, top):
        super().__init__(top)
        self.teams("a", "b")
        self.sweep("a", 8)
        self.sweep("b", 2)
        self.applied, self.observed = None, empty_cluster(load(self.repo).require())

    def teams(self, *names):
        projects = (doc("Project", name, paths=[f"{name[0]}/"]) for name in names)
        self.write("projects", *projects, doc("Project", "anywhere"))

    def sweep(self, team, count):
        self.write(f"{team}/sweep", *(job(f"j{at}", team, resources={}, image="x") for at in range(count)))

    def push(self, message="A change"):
        """The projects that are then held back."""
        part = sound_part(load(self.repo, self.commit(message)))
        backend = SimpleNamespace(
            target=self.observed.target, accepted=lambda: self.applied, observe=lambda: self.observed
        )
        self.applied = RevisionJudge(RevisionCheck(backend, part.loaded), part).revision_to_apply(0)
        self.observed = forecast(
            self.applied.desired, self.observed, self.observed.at, CALENDAR
        ).world.observed()
        return [each.project for each in self.applied.held_back]

    def count(self, project):
        return sum(each.project == project for each in self.applied.desired.jobs.values())


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    assert server.push() == []
    return server


@pytest.mark.parametrize(
    "spoil",
    [
        lambda server: (server.repo / "a/sweep.yaml").write_text("kind: [ Project b"),
        lambda server: (server.repo / "a/gone.yaml").symlink_to("nowhere"),
        lambda server: server.write("a/sweep", job("j0", "b"), doc("Project", "b", paths=["**"])),
        lambda server: server.write("a/node", doc("Node", "gpu-0", taints=["out:NoExecute"])),
        lambda server: (server.repo / ".reconcilerignore").write_text("a/\n"),
    ],
)
def test_the_rest_applies(server, spoil):
    spoil(server)
    server.sweep("b", 1)
    server.write("pools", doc("NodePool", "main", nodes=["gpu-*"], labels={"rack": "r1"}))
    assert server.push() == ["a"]
    desired = server.applied.desired
    assert (server.count("a"), server.count("b"), desired.nodes) == (8, 1, {})
    assert desired.pools["main"].labels == {"rack": "r1"}


def test_the_first_revision_applies_without_a_faulty_project(tmp_path):
    server = Server(tmp_path)
    server.write("a/again", job("j0", "a"))
    assert (server.push(), server.count("a"), server.count("b")) == (["a"], 0, 2)


def test_a_held_back_projects_job_is_still_a_parent_and_closes_no_circle(server):
    server.write("a/child", job("child", "a", after="b/later"))
    server.write("b/later", job("later", "b"))
    assert server.push() == []
    (server.repo / "b/sweep.yaml").write_text("kind: [")
    server.write("a/more", job("more", "a", after="b/j0"))
    assert server.push() == ["b"]
    assert server.observed.records.jobs["a/more"].awaits_parents
    server.sweep("b", 2)
    server.write("b/later", job("later", "b", after="a/child"))
    assert server.push() == ["a", "b"]
    assert not server.applied.desired.jobs["b/later"].after


def test_only_a_new_or_edited_reservation_is_held_against_the_real_nodes(server):
    def reserve(gpus, end):
        spec = {"project": "a", "gpus": gpus, "start": "2900-01-01", "end": end}
        server.write("reserved", doc("Reservation", "paper", **spec))

    def check_as_plan_and_push():
        change = load_change(server.repo, None, None, merged=False)
        try:
            review_change(change, server.observed, server.applied, "live")
        except InvalidInput as error:
            with pytest.raises(InvalidInput) as refusal:
                server.push()
            assert refusal.value.diagnostics == error.diagnostics
            return [(each.file, each.code) for each in error.diagnostics]
        return server.push()

    server.write("cluster", doc("Cluster", "lab", backend="agents"))
    server.observed = replace(server.observed, target=replace(server.observed.target, backend="agents"))
    gpus = sum(len(each.hardware.gpus) for each in server.observed.nodes.values())
    reserve(gpus + 1, "2900-01-02")
    assert check_as_plan_and_push() == [("reserved.yaml", "over-reserved")]
    reserve(gpus, "2900-01-02")
    assert check_as_plan_and_push() == []
    server.write("broken", doc("Node", "gpu-0", disabledGpus=[0]))
    assert check_as_plan_and_push() == []
    reserve(gpus, "2900-01-03")
    assert check_as_plan_and_push() == [("reserved.yaml", "over-reserved")]


def test_a_job_that_kubernetes_cannot_run_holds_back_its_project(server):
    server.observed = replace(server.observed, target=replace(server.observed.target, backend="kubernetes"))
    server.write("a/bare", job("bare", "a"))
    server.sweep("b", 3)
    assert (server.push(), server.count("a"), server.count("b")) == (["a"], 8, 3)
    assert "a/bare: a Pod needs an `image`" in server.applied.held_back[0].reason


def test_jobs_that_a_new_label_schema_refuses_stay_as_they_were(server):
    server.write("labels", doc("LabelSchema", "labels", keys={"speed": {"type": "version"}}))
    server.write("pools", doc("NodePool", "main", nodes=["gpu-*"], labels={"speed": "9.0.1"}))
    server.write(
        "b/fast",
        job("fast", "b", constraints="speed gt 5.0.1"),
        job("idle", "b", constraints="speed gt 50.0.1"),
    )
    assert server.push() == []
    server.remove("labels")
    server.write("pools", doc("NodePool", "main", nodes=["gpu-*"], labels={"speed": "high"}))
    assert (server.push(), server.count("b")) == (["b"], 4)
    assert server.observed.records.jobs["b/fast"].attempt


def test_a_job_that_is_moved_into_the_wrong_folder_is_not_taken_for_removed(server):
    (server.repo / "b/sweep.yaml").rename(server.repo / "a/theirs.yaml")
    assert (server.push(), server.count("b")) == (["a"], 2)


def move_the_pools(server):
    (server.repo / "pools.yaml").rename(server.repo / "b/pools.yaml")


def link_twice(server):
    (server.repo / ".shared").mkdir()
    (server.repo / "b/sweep.yaml").rename(server.repo / ".shared/sweep.yaml")
    for team in "ab":
        (server.repo / team / "more").symlink_to("../.shared")


@pytest.mark.parametrize(
    ("spoil", "refusal"),
    [
        (move_the_pools, "the NodePool main would be lost"),
        (lambda server: server.teams("a", "b2"), "the Project b|the job b/j0"),
        (link_twice, "has 2 errors"),
        (lambda server: server.write("loose", job("x", "anywhere"), job("x", "anywhere")), "has 1 error"),
        (
            lambda server: server.write(
                "nodes",
                doc("Node", "gpu-0", taints=["x:NoExecute"]),
                doc("Node", "gpu-1", taints=["x:NoExecute"]),
            ),
            "mass removal",
        ),
    ],
)
def test_what_is_not_confined_is_refused_whole(server, spoil, refusal):
    spoil(server)
    with pytest.raises(ReconcilerError, match=refusal):
        server.push()


def test_emptying_every_folder_stops_no_job(server):
    for team in "ab":
        shutil.rmtree(server.repo / team)
    assert (server.push(), server.count("a"), server.count("b")) == (["a", "b"], 8, 2)


def test_a_mistake_stays_held_when_others_run_more_and_a_revert_ends_it(server):
    server.remove("a/sweep")
    assert server.push() == ["a"]
    for count in (20, 21):
        server.sweep("b", count)
        assert (server.push(), server.count("a"), server.count("b")) == (["a"], 8, count)
    server.sweep("a", 8)
    assert server.push() == []


def test_a_mistake_stays_held_through_the_teams_other_edits_and_others_trailers(server):
    server.remove("a/sweep")
    assert server.push() == ["a"]
    server.sweep("b", 20)
    server.write("a/other", job("other", "a", resources={}))
    assert (server.push(), server.count("a")) == (["a"], 8)
    (server.repo / "a/broken.yaml").write_text("kind: [")
    assert server.push() == ["a"]
    server.remove("a/broken")
    assert (server.push(), server.count("a")) == (["a"], 8)
    assert "mass removal" in server.applied.held_back[0].reason
    server.write("loose", job("x", "anywhere"))
    assert (server.push(ALLOWED), server.count("a"), server.count("anywhere")) == (["a"], 8, 1)
    server.sweep("a", 4)
    assert (server.push(), server.count("a")) == ([], 5)


def test_a_trailer_outlasts_a_typo_beside_it(server):
    (server.repo / "a/sweep.yaml").write_text("kind: [")
    assert server.push(ALLOWED) == ["a"]
    server.sweep("b", 3)
    assert server.push() == ["a"]
    server.sweep("a", 1)
    assert (server.push(), server.count("a")) == ([], 1)


def test_an_empty_commit_with_the_trailer_allows_everything(server):
    server.remove("a/sweep")
    assert server.push() == ["a"]
    assert (server.push(ALLOWED), server.count("a")) == ([], 0)


def test_the_loop_goes_on_while_a_revision_is_checked(tmp_path, monkeypatch):
    checking, done = threading.Event(), threading.Event()
    monkeypatch.setattr(RevisionCheck, "refuse_errors", lambda *_: (checking.set(), done.wait(60)))
    loaded = load(Server(tmp_path).repo)
    with running(AgentsBackend(tmp_path / "state", "lab")) as controller:
        follower = threading.Thread(target=controller.take_revision, args=[loaded])
        follower.start()
        assert checking.wait(60)
        assert controller.change(lambda backend: backend.accepted()) is None
        done.set()
        follower.join()
        assert controller.accepted.desired == loaded.desired
