"""The recorder and its store, fed by the planner's events and by samples that are made up here."""

import random
import sqlite3
import threading
from contextlib import closing
from itertools import pairwise

import pytest
from msgspec.structs import replace

from reconciler.backends.backups import backup, restore
from reconciler.backends.kubernetes import busy_totals
from reconciler.backends.kubernetes.busy_totals import TotalsCopy
from reconciler.backends.notifier_state import FileSlot
from reconciler.control.inspecting import reads
from reconciler.control.inspecting.cluster_view import ClusterView
from reconciler.control.inspecting.real_use import ServedUse
from reconciler.control.serving.use_recorder import UseRecorder
from reconciler.model.events import LoggedEvent
from reconciler.model.log_summary import LogWindow
from reconciler.model.samples import GpuSample, NodeSample, ReplicaSample
from reconciler.model.use_history import MOST_POINTS, Account, UsePoint, in_slots, merged
from reconciler.render.top import top_text
from reconciler.render.usage import usage_csv, usage_text
from reconciler.store import use_history
from reconciler.store.access import AccessStore
from reconciler.store.use_history import BusyTotals, NewPoint, Reading, UseStore
from tests.support.clusters import Lab
from tests.support.dashboard import ReadOnlyBackend
from tests.support.disks import fill, small_disk

HOUR, DAY = 3600, 86400
ANN = Account("a", "ann", "default", False)


class Sampled(ReadOnlyBackend):
    """A planner test's cluster with a recorder. `levels` has the utilisation of a job, or of a job on a node."""

    def __init__(self, lab, folder, copy=None):
        super().__init__(lab)
        self.levels, self.silent, self.simulated = {}, set(), set()
        self.log, self.latest = [], {}
        self.restart(folder, copy)
        self.settle()

    def restart(self, folder, copy=None):
        folder.mkdir(exist_ok=True)
        self.served = ServedUse(UseStore(folder), lambda: self.latest)
        self.recorder = UseRecorder(self.served, lambda: self, copy, lambda: self.lab.now)
        self.recorder.poll()

    def stop(self):
        (stopping := threading.Event()).set()
        self.recorder.run(stopping)

    def settle(self):
        self.lab.settle()
        new = list(enumerate(self.lab.log, 1))[len(self.log) :]
        self.log += [LoggedEvent(serial, self.lab.now, event) for serial, event in new]

    def events(self, after=0):
        return self.log[after:]

    def events_since(self, _):
        return LogWindow(self.log, False)

    def run_for(self, seconds):
        for _ in range(seconds // 10):
            self.lab.now += 10
            self.latest = {x: self._sample(x) for x in self.lab.records.nodes if x not in self.silent}
            self.recorder.poll()
            self.recorder.poll()  # the same samples again

    def _sample(self, node):
        replicas = [
            ReplicaSample(each.attempt.serial, rank, (gpu,) * len(place.gpus), 2.0, 1 << 30)
            for job, each in self.lab.records.jobs.items()
            for rank, place in enumerate(each.attempt.placements if each.attempt else ())
            for gpu in [GpuSample(self.levels.get((job, node), self.levels.get(job)), 4 << 30, 100.0, 50.0)]
            if place.node == node
        ]
        return NodeSample(self.lab.now, 10, (), tuple(replicas), node in self.simulated)

    def read(self, read, *arguments):
        return ClusterView(None, backend=self, served_use=self.served).read(read, *arguments)

    def minutes(self, seconds=DAY):
        """Booked, measured, busy and simulated."""
        usage = self.read(reads.usage, seconds)
        return {
            (each.project, getattr(each, "owner", None)): tuple(
                x and round(60 * x, 3)
                for x in (each.gpu_hours, each.measured_hours, each.busy_hours, each.simulated_hours)
            )
            for each in (*usage.projects, *usage.owners)
        }


def one_job(folder, copy=None):
    cluster = Sampled(Lab().pool().projects(a=1).job("a/train"), folder, copy)
    cluster.levels["a/train"] = 0.5
    return cluster


def test_busy_idle_and_unknown_time_are_kept_apart_by_project_and_owner(tmp_path):
    lab = (
        Lab()
        .pool(count=2, gpus=2)
        .pool("parts", gpuPolicy="share")
        .put("GpuPolicy", "share", schedule="share")
    )
    lab.projects(dept=None, a=4, b=1, c=1).put("Project", "a", parent="dept").put(
        "Project", "b", parent="dept"
    )
    lab.job("a/gang", 2, replicas=2, owner="ann").job("b/idle", 0, {"gpuMemory": "25%"})
    cluster = Sampled(lab.job("c/blind", 0, {"gpuMemory": "50%"}), tmp_path)
    cluster.levels |= {("a/gang", "gpu-0"): 1.0, ("a/gang", "gpu-1"): 0.5, "b/idle": 0.0}
    cluster.simulated.add("parts-0")
    cluster.run_for(240)
    cluster.silent.add("gpu-1")
    cluster.run_for(120)
    assert cluster.minutes() == {
        ("dept", None): (25.5, 21.5, 16, 1.5),
        ("a", None): (24, 20, 16, 0),
        ("a", "ann"): (24, 20, 16, 0),
        ("b", None): (1.5, 1.5, 0, 1.5),
        ("b", ""): (1.5, 1.5, 0, 1.5),
        ("c", None): (3, 0, None, 0),
        ("c", ""): (3, 0, None, 0),
    }
    usage = cluster.read(reads.usage)
    rows = [line.split()[:7] for line in usage_text(usage)]
    assert ["a", "ann", "default", "0.4", "0.27", "0.07", "0.07"] in rows
    assert ["b", "default", "0.03", "0*", "0.03*", "0", "0.03"] in rows
    assert ["c", "default", "0.05", "-", "-", "0.05", "0.05"] in rows
    assert usage_csv(usage, "owners").splitlines()[2:] == [
        "b,,default,0.025,0.25,0.025,0,0.025",
        "c,,default,0.05,0.5,0,,0",
    ]

    top = cluster.read(reads.top)
    assert [(x.job, x.gpus, x.measured_gpus, x.busy_gpus, x.power, x.simulated) for x in top.jobs] == [
        ("a/gang", 4, 2, 2, None, False),
        ("b/idle", 0.25, 0.25, 0, 100, True),
        ("c/blind", 0.5, 0, None, 100, True),
    ]
    lines = [" ".join(line.split()) for line in top_text(top)]
    assert lines[1:4] == [
        "a/gang ann 4 100% ? ? 50°C ? ? 2 of its GPUs measured",
        "b/idle 0.25 0% 4.0Gi 100W 50°C 2 1.0Gi simulated",
        "c/blind 0.5 ? 4.0Gi 100W 50°C 2 1.0Gi simulated",
    ]
    detail = "\n".join(top_text(cluster.read(reads.top, "gang"), in_detail=True))
    assert "▇" * 24 + "█" * 12 in detail and "gpu-1" in detail


def test_busy_time_follows_a_project_and_a_pool_that_move_as_booked_time_does(tmp_path):
    lab = Lab().pool().projects(a=1, old=None, new=None).put("Project", "a", parent="old").job("a/train")
    cluster = Sampled(lab, tmp_path)
    cluster.levels["a/train"] = 0.5
    for kind, name, change in (("Project", "a", {"parent": "new"}), ("NodePool", "gpu", {"quotaGroup": "x"})):
        cluster.run_for(60)
        lab.put(kind, name, **change)
        cluster.settle()
    cluster.run_for(120)
    rows = cluster.read(reads.usage).projects
    assert {(x.project, x.group): round(60 * x.busy_hours, 1) for x in rows} == {
        ("old", "default"): 0.5,
        ("new", "default"): 0.5,
        ("new", "x"): 1,
        ("a", "default"): 1,
        ("a", "x"): 1,
    }


def test_a_job_keeps_its_history_when_it_ends_and_a_namesake_gets_none_of_it(tmp_path):
    cluster = one_job(tmp_path)
    cluster.run_for(30)
    cluster.silent.add("gpu-0")
    cluster.run_for(20)
    cluster.silent.clear()
    cluster.run_for(10)
    cluster.lab.exit("a/train")
    cluster.settle()
    cluster.run_for(20)
    (job,) = cluster.read(reads.top, "train").jobs
    levels = [each and each.utilisation for each in in_slots(job.history.points, 6)]
    assert (job.running, levels) == (False, [0.5, 0.5, 0.5, None, None, 0.5])
    cluster.lab.job("a/train", uid="another")
    cluster.settle()
    assert [(x.running, x.history) for x in cluster.read(reads.top, "train").jobs] == [(True, None)]


@pytest.mark.parametrize("disk_lasts", [True, False])
def test_the_next_server_counts_on_and_what_nobody_saw_is_unknown(tmp_path, disk_lasts):
    copy = None if disk_lasts else TotalsCopy(FileSlot(tmp_path))
    cluster = one_job(tmp_path / "first", copy)
    cluster.run_for(120)
    cluster.stop()
    cluster.lab.now += 600
    cluster.latest = {"gpu-0": replace(cluster.latest["gpu-0"], at=cluster.lab.now)}
    cluster.restart(tmp_path / ("first" if disk_lasts else "second"), copy)
    cluster.run_for(60)
    assert cluster.minutes()["a", None] == (13, 3, 1.5, 0)
    assert cluster.minutes(300)["a", None] == (5, 1, 0.5, 0)
    assert merged(cluster.read(reads.top, "train").jobs[0].history.points).seconds == (
        180 if disk_lasts else 60
    )


def test_a_damaged_history_fails_no_report_and_no_backup_and_begins_anew(tmp_path):
    cluster = one_job(state := tmp_path / "state")
    AccessStore(state).create_token("read", "")
    cluster.run_for(60)
    cluster.stop()
    backup(state, tmp_path / "good")
    restore(tmp_path / "good", tmp_path / "restored")
    assert UseStore(tmp_path / "restored").totals() == UseStore(state).totals() != ([], [])

    (state / "use.db").write_bytes(b"rubbish" * 1000)
    assert "use.db is damaged" in cluster.read(reads.usage).warnings[0]
    assert cluster.minutes()["a", None] == (1, 0, None, 0)
    assert backup(state, tmp_path / "bad").files == ("access.db",)
    cluster.restart(state)
    cluster.run_for(120)
    assert cluster.minutes()["a", None] == (3, 2, 1, 0)
    (state / "use.db").unlink()
    cluster.run_for(60)
    assert cluster.read(reads.top, "train").jobs[0].history and not cluster.recorder.warnings


def test_a_later_releases_history_is_left_alone(tmp_path):
    cluster = one_job(tmp_path)
    cluster.run_for(20)
    cluster.stop()
    with closing(sqlite3.connect(tmp_path / "use.db")) as db:
        db.execute(f"PRAGMA user_version = {use_history.FORMAT.version + 1}")
    before = (tmp_path / "use.db").read_bytes()
    cluster.restart(tmp_path)
    cluster.run_for(20)
    assert "this release knows only" in cluster.recorder.warnings[0]
    assert (tmp_path / "use.db").read_bytes() == before


def test_on_a_full_disk_it_says_so_and_stores_the_totals_later(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        cluster = one_job(disk)
        cluster.run_for(60)
        fill(disk)
        cluster.run_for(60)
        assert "is nearly full" in cluster.recorder.warnings[0]
        (disk / "filler").unlink()
        cluster.run_for(60)
        assert (cluster.minutes()["a", None], cluster.recorder.warnings) == ((3, 3, 1.5, 0), ())
        cluster.stop()


@pytest.mark.parametrize("seed", range(3))
def test_thinning_an_attempt_keeps_its_means_and_an_even_resolution(tmp_path, seed):
    chance, store, points, now = random.Random(seed), UseStore(tmp_path), [], 1.7e9
    while now < 1.7e9 + 7 * DAY:
        seconds = chance.choice((10, 10, 300))
        points.append(
            UsePoint(now, now + seconds, seconds, chance.random(), 1e10, None, 50, chance.random(), 1)
        )
        now += seconds + chance.choice((0, 0, 0, 900))
    store.add_points(NewPoint(serial, f"a/{serial}", 1, 1.7e9, False, x) for x in points for serial in (1, 2))
    kept = store.attempt("a/1", 1).points
    assert MOST_POINTS / 2 <= len(kept) <= MOST_POINTS
    assert all(a.end <= b.start < a.start + 4 * HOUR for a, b in pairwise(kept))
    thinned, whole = merged(kept), merged(points)
    assert (thinned.start, thinned.end, thinned.power) == (whole.start, whole.end, None)
    for name in ("seconds", "utilisation", "gpu_memory", "cpu"):
        assert getattr(thinned, name) == pytest.approx(getattr(whole, name), rel=1e-5)


def test_the_store_stays_bounded_and_thinning_changes_no_total(tmp_path, monkeypatch):
    monkeypatch.setattr(use_history, "ENDED_ATTEMPTS_KEPT", 20)
    store, times = UseStore(tmp_path), range(0, 1000 * DAY + 1, 8 * HOUR)
    for at in times:
        point = UsePoint(at, at + 10, 10, *[1.0] * 6)
        store.add_points(
            [NewPoint(at, f"a/{at}", 1, at, False, point), NewPoint(1, "a/long", 1, 0, False, point)]
        )
        store.add_totals(BusyTotals([ANN], [Reading(at, [at, at / 2])]))
        if at % (50 * DAY) == 0:
            store.thin(at, running=1)
    assert [at for at in times[-30:] if store.attempt(f"a/{at}", 1)] == list(times[-20:])
    assert store.attempt("a/long", 1) and len(store.totals().readings) < 820
    assert store.between(400.3 * DAY, 999 * DAY)[ANN] == pytest.approx((598.7 * DAY, 598.7 * DAY / 2))

    monkeypatch.setattr(busy_totals, "_MOST_COUNTERS", 100)
    (copy := TotalsCopy(FileSlot(tmp_path))).write(store.totals())
    ages = [times[-1] - each.at for each in copy.read().readings]
    assert len(ages) == 50 and all(older < 2 * newer + DAY for older, newer in pairwise(ages))
    assert copy.read().between(0, 1000 * DAY) == store.between(0, 1000 * DAY)
