"""What a server promises beyond the contract: order, silence, long polls, and reports that can't be trusted."""

import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from msgspec.structs import replace

from reconciler.backends.agents import backend
from reconciler.backends.agents.backend import AgentsBackend
from reconciler.backends.agents.liveness import RECONNECT_SECONDS, SILENT_AFTER
from reconciler.backends.local import LocalBackend, stored_state
from reconciler.calendars import CALENDAR
from reconciler.model import events as e
from reconciler.model.desired import Project
from reconciler.model.errors import ReconcilerError
from reconciler.model.hardware import Gpu, GpuLink, Hardware
from reconciler.model.node_reports import ForeignProcess, ReplicaStatus, ResetStatus
from reconciler.model.records import Placement
from reconciler.planning.options import StepOptions
from reconciler.planning.step import step
from reconciler.store.access import AccessStore
from tests.backends.harness import accepted, job
from tests.support.cli import eventually
from tests.support.clusters import Lab


def labelled(request, value):
    return replace(request, report=replace(request.report, labels={"k": value}))


def test_a_late_or_repeated_report_changes_nothing_even_from_an_earlier_process(rig):
    rig.manage()
    first, second = (labelled(rig.n0.session.request(), value) for value in "12")
    never_sent = labelled(rig.n0.session.request(), "3")
    for request in (second, first, labelled(second, "again")):
        rig.backend.sync("n0", request)
    assert rig.report().labels == {"k": "2"}
    rig.n0.restart()
    rig.sync()
    rig.backend.sync("n0", never_sent)
    assert (rig.report().labels, rig.report().ready) == ({}, True)
    rig.stop_server()
    rig.start_server()
    rig.backend.sync("n0", never_sent)
    assert (rig.report().labels, rig.report().ready) == ({}, False)


def test_a_late_reply_starts_nothing(rig):
    a = job("a", "echo ran")
    rig.manage()
    rig.accept(a)
    rig.start(a)
    late = rig.backend.sync("n0", rig.n0.session.request())
    rig.stop(a)
    rig.sync()
    rig.acknowledge(a)
    rig.sync()
    for _ in range(2):
        rig.n0.session.receive(late)
        assert rig.n0.session.request().report.replicas == ()
        rig.n0.restart()


def test_a_heartbeat_wakes_nobody_and_writes_nothing(rig):
    rig.manage()
    rig.backend.wait(0)
    woken, files = [], lambda: [each.read_bytes() for each in sorted((rig.folder / "state").glob("*-wal"))]
    rig.backend.watch("n0", lambda: woken.append("n0"))
    waiter, before = threading.Thread(target=rig.backend.wait, args=(600,), daemon=True), files()
    waiter.start()
    reply = rig.n0.sync(rig.backend, times=5)
    waiter.join(0.1)
    assert (waiter.is_alive(), woken, files()) == (True, [], before)
    assert before and not rig.backend.has_news_for("n0", reply) and not rig.n0.session.has_news()
    rig.backend.sync("n0", labelled(rig.n0.session.request(), "new"))
    eventually(lambda: not waiter.is_alive())


def test_a_long_poll_hears_of_its_own_node_and_of_its_gangs_port(rig):
    a = job("a", "true", replicas=2)
    rig.manage()
    rig.accept(a)
    woken, held = [], rig.n1.sync(rig.backend)
    unwatch = rig.backend.watch("n1", lambda: woken.append("n1"))
    rig.commit(e.Cordoned("n0", "test"))
    assert (woken, rig.backend.has_news_for("n1", held)) == ([], False)
    rig.start(a, Placement("n0", (0,)), Placement("n1", (0,)))
    assert (woken, rig.backend.has_news_for("n1", held)) == (["n1"], True)
    held = rig.n1.sync(rig.backend, times=2)
    assert not held.assignment.replicas[0].start and not rig.backend.has_news_for("n1", held)
    rig.sync(rig.n0)
    assert (woken, rig.backend.has_news_for("n1", held)) == (["n1", "n1"], True)
    unwatch()
    rig.stop(a)
    assert len(woken) == 2


def test_a_revision_wakes_only_the_nodes_whose_jobs_it_changes(rig):
    a, woken = job("a", "sleep 600"), []
    rig.manage()
    rig.accept(a)
    rig.start(a)
    for node in ("n0", "n1"):
        rig.backend.watch(node, lambda node=node: woken.append(node))
    rig.accept(a, job("b", "true"))
    assert woken == []
    held = rig.n0.sync(rig.backend, times=2)
    rig.accept(job("a", "sleep 600", timeout=60))
    assert (woken, rig.backend.has_news_for("n0", held)) == (["n0"], True)


def test_a_running_replica_hears_of_a_new_timeout_and_grace_period(rig):
    def order():
        return rig.n0.sync(rig.backend, times=2).assignment.replicas[0]

    a = job("a", "sleep 600")
    rig.manage()
    rig.accept(a)
    rig.start(a)
    assert (order().deadline, order().grace_period) == (None, 5)
    rig.accept(job("a", "sleep 600", timeout=600))
    assert order().deadline == rig.records().jobs[a.id].attempt.started_at + 600
    rig.commit(e.Edited(a.id, (), 7.0))
    assert order().grace_period == 7


def test_a_start_that_is_still_to_come_has_the_latest_secret_and_user(rig, state):
    def reply():  # which never reaches the agent
        return rig.backend.sync("n0", rig.n0.session.request())

    a = job("a", "true", secrets={"TOKEN": "hf"})
    AccessStore(state).set_secret("p", "hf", "old")
    rig.manage()
    rig.accept(a)
    rig.start(a)
    replies, last = [reply()], rig.backend.accepted()
    AccessStore(state).set_secret("p", "hf", "new")
    replies.append(reply())
    desired = replace(last.desired, content_hash="next", projects={"p": Project("p", run_as="ann")})
    rig.backend.accept(replace(last, desired=desired), last.desired.content_hash)
    replies.append(reply())
    starts = [each.assignment.replicas[0].start for each in replies]
    assert [(each.secrets["TOKEN"], each.run_as) for each in starts] == [
        ("old", ""),
        ("new", ""),
        ("new", "ann"),
    ]
    assert len({each.tag for each in replies}) == 3


def test_a_secret_is_sent_only_until_its_replica_has_started(rig, state):
    AccessStore(state).set_secret("p", "hf", "p/hf")
    a = job("a", "true", secrets={"TOKEN": "hf"})
    rig.manage()
    rig.accept(a)
    rig.start(a)
    assert rig.n0.sync(rig.backend).assignment.replicas[0].start.secrets == {"TOKEN": "p/hf"}
    assert rig.n0.sync(rig.backend).assignment.replicas[0].start is None


def test_a_silent_node_is_not_ready_and_the_servers_own_pause_doesnt_count(rig):
    rig.manage()
    rig.skipped += 3600
    assert rig.report().ready
    rig.pass_time(SILENT_AFTER, rig.n1)
    assert (rig.report().ready, rig.report("n1").ready, rig.report("n1").silent_since) == (False, True, None)
    assert SILENT_AFTER <= rig.backend.observe().at - rig.report().silent_since < 2 * SILENT_AFTER
    rig.sync()
    assert (rig.report().ready, rig.report().silent_since) == (True, None)


def test_after_a_restart_every_node_is_there_and_is_waited_for_a_while(rig):
    rig.manage()
    rig.stop_server()
    rig.skipped += 3600
    rig.start_server()
    started = rig.backend.observe()
    assert [(each.hardware, each.ready) for each in started.nodes.values()] == [
        (node.hardware, False) for node in rig.nodes
    ]
    rig.sync(rig.n0)
    assert "n1" in rig.backend.observe().paused
    rig.pass_time(RECONNECT_SECONDS + 1, rig.n0)
    assert rig.backend.observe().paused == ""
    assert rig.report("n1").silent_since == pytest.approx(started.at, abs=5)


def test_a_reader_does_not_take_the_news_that_the_loop_waits_for(rig):
    rig.manage()
    rig.backend.wait(0)
    with ThreadPoolExecutor(1) as reader:
        reader.submit(rig.pass_time, SILENT_AFTER + 1).result()  # it observes
    assert rig.backend._has_news(rig.backend._handler.fleet)
    rig.backend.observe()
    assert not rig.backend._has_news(rig.backend._handler.fleet)


def test_agents_that_come_back_one_by_one_are_waited_for(rig):
    rig.manage()
    rig.pass_time(200)
    rig.sync(rig.n0)
    assert "n1" in rig.backend.observe().paused
    rig.sync(rig.n1)
    assert rig.backend.observe().paused == ""


def test_a_flapping_agent_cant_pause_the_cluster_for_good(rig):
    rig.manage()
    paused = []
    for _ in range(30):
        rig.pass_time(SILENT_AFTER + 1)
        rig.sync(rig.n0)
        paused.append(bool(rig.backend.observe().paused))
    assert 10 <= sum(paused) <= 20


@pytest.mark.parametrize("skew", [-86_400, 86_400])
def test_a_deadline_and_an_end_are_on_the_servers_clock(rig, skew):
    a = job("a", "sleep 60", timeout=0.5)
    rig.skipped = skew
    rig.stop_server()
    rig.start_server()
    rig.manage()
    rig.accept(a)
    began = rig.backend.observe().at
    rig.backend.commit(rig.start_events(a), began, rig.records().counters.serial)
    eventually(lambda: rig.sync() or rig.statuses(a)[0].state != "running")
    [end] = rig.statuses(a)
    assert end.timed_out and began + 0.5 <= end.ended_at <= rig.backend.observe().at + 1


def test_no_job_starts_beside_an_old_copy(rig, tmp_path):
    old = job(
        "old",
        f"trap '' TERM; touch {tmp_path}/up; while [ ! -e {tmp_path}/go ]; do sleep 0.02; done",
        grace=60,
    )
    new = job("new", "true")
    rig.manage()
    rig.accept(old, new)
    rig.start(old)
    rig.sync()
    eventually((tmp_path / "up").exists)
    rig.acknowledge(old)
    rig.start(new)
    rig.sync()
    assert rig.statuses(new) == []
    (tmp_path / "go").touch()
    eventually(rig.n0.session.has_news)
    eventually(lambda: rig.sync() or rig.statuses(new))


def test_a_node_that_lost_its_folder_doesnt_start_a_replica_again(rig):
    a = job("a", "sleep 60")
    rig.manage()
    rig.accept(a)
    rig.start(a)
    rig.sync()
    rig.n0.end_everything()
    rig.n0.folder = rig.folder / "reinstalled"
    rig.n0.restart()
    rig.sync()
    assert [each.state for each in rig.statuses(a)] == ["vanished"]
    assert rig.n0.session.request().report.replicas == ()


def test_an_agent_of_another_store_keeps_its_jobs_and_gets_none(rig, tmp_path):
    a = job("a", "sleep 60")
    rig.manage()
    rig.accept(a)
    rig.start(a)
    rig.sync()
    other = AgentsBackend(tmp_path / "other", "lab")
    with other.lease():
        other.accept(accepted(), "")
        rig.n0.sync(other, times=3)
        report = other.observe().nodes["n0"]
    assert (report.ready, report.replicas) == (False, ()) and "another store" in report.problem
    rig.sync()
    assert rig.report().ready and rig.statuses(a)[0].state == "running"


def test_a_state_folder_belongs_to_one_kind_of_back_end(rig, tmp_path):
    rig.accept()
    assert stored_state(tmp_path / "state").backend == "agents"
    with pytest.raises(ReconcilerError, match="belongs to the agents back end"):
        LocalBackend(tmp_path / "state", "lab").observe()
    with (local := LocalBackend(tmp_path / "local", "lab")).lease():
        local.accept(accepted(), "")
    with (
        pytest.raises(ReconcilerError, match="the local back end"),
        AgentsBackend(tmp_path / "local", "").lease(),
    ):
        pass
    with pytest.raises(ReconcilerError, match="run on other machines"):
        rig.backend.forget()


def test_a_log_comes_in_pieces_and_a_silent_node_is_named(rig, monkeypatch):
    a = job("a", "seq 100000")
    rig.manage()
    rig.accept(a)
    rig.start(a)
    eventually(lambda: rig.sync() or rig.statuses(a)[0].state == "exited")
    unwatch = rig.backend.watch("n0", lambda: rig.sync(rig.n0))
    assert rig.log(a).split() == [str(number + 1) for number in range(100_000)]
    unwatch()
    monkeypatch.setattr(backend, "LOG_TIMEOUT", 0.05)
    for _ in range(2):
        with pytest.raises(ReconcilerError, match="on n0, whose agent doesn't answer"):
            rig.log(a)
        rig.pass_time(SILENT_AFTER)
        monkeypatch.setattr(backend, "LOG_TIMEOUT", 600)
    assert rig.n0.sync(rig.backend).logs == ()


def test_a_newer_message_is_refused(rig):
    request = rig.n0.session.request()
    with pytest.raises(ReconcilerError, match="format version 99"):
        rig.backend.sync("n0", replace(request, version=99))
    with pytest.raises(ReconcilerError, match="format version 99"):
        rig.n0.session.receive(replace(rig.backend.sync("n0", request), version=99))


def test_a_node_cant_end_anothers_replica_or_claim_a_serial_to_come(rig):
    a = job("a", "sleep 60")
    rig.manage()
    rig.accept(a)
    rig.start(a)
    rig.sync()
    request, forged = (
        rig.n1.session.request(),
        ReplicaStatus(rig.records().jobs[a.id].attempt.serial, 0, "exited", 0),
    )
    report = replace(request.report, replicas=(forged,), serial=10**6, retired=True, silent_since=1.0)
    rig.backend.sync("n1", replace(request, report=report))
    assert rig.report("n1") == replace(request.report, serial=0)


def nonsense(random, report, serial):
    def number():
        return random.choice([0, 0, 1, 2, -1, 63, 10**6, 80 << 30, 2**63 - 1, -(2**63), serial])

    def text():
        return random.choice(["", "x", "12.x", "-", "\0", "\x1b[2J", "é" * 9000, "9" * 500, "mig", "a\nb"])

    def some(make):
        return tuple(make() for _ in range(random.randrange(4)))

    def status():
        state = random.choice(["running", "exited", "refused", "vanished"])
        at = random.choice([None, -1e308, 1e308, 0.0])
        return ReplicaStatus(
            random.choice([serial, number()]), number() % 2, state, number(), ended_at=at, message=text()
        )

    keys = ["gpu-count", "cuda-version", "gpu.schedule", "mem-gb", text()]
    gpus, links = some(lambda: Gpu(text(), text(), number())), some(lambda: GpuLink(some(number), number()))
    fields = {
        "hardware": random.choice(
            [Hardware(number(), number(), cuda_version=text())]
            + [
                replace(report.hardware, **each)
                for each in ({"gpus": gpus}, {"links": links}, {"arch": text()})
            ]
        ),
        "labels": {random.choice(keys): text()},
        "carried_labels": {random.choice(keys): text()},
        "address": text(),
        "serial": number(),
        "replicas": some(status),
        "foreign": some(lambda: ForeignProcess(number(), number(), text())),
        "reset": ResetStatus(number(), random.choice(["done", "failed"]), "setup", text(), text()),
    }
    return replace(report, **dict(random.sample(sorted(fields.items()), 2)))


@pytest.mark.parametrize("schedule", ["topology", "core_mem"])
def test_no_report_crashes_the_planner_or_the_store(rig, schedule):
    resources = {"gpuMemory": "50%", "gpuCompute": 50} if schedule == "core_mem" else {"cpu": 1}
    lab = Lab().put("GpuPolicy", "p", schedule=schedule).put("NodePool", "p", nodes=["n*"], gpuPolicy="p")
    lab.projects(a=1).jobs("a", 3, resources=resources, restart="always", constraints="gpu-count gt 0")
    lab.job("a/pair", gpus=2, resources=resources, constraints="cuda-version>=12")
    rig.backend.accept(replace(accepted(), desired=lab.desired), "")
    rig.sync(rig.n0)
    random, request, starts = Random(schedule), rig.n0.session.request(), 0
    for sequence in range(request.sequence, request.sequence + 400):
        records = rig.records()
        node, attempts = (
            records.nodes.get("n0"),
            [each.attempt for each in records.jobs.values() if each.attempt],
        )
        report = replace(
            request.report, serial=records.counters.serial, carried_labels=node.labels if node else {}
        )
        report = replace(
            report, reset=node and node.order and ResetStatus(node.order.serial, "done", "verify")
        )
        if sequence > 20:
            report = nonsense(random, report, attempts[0].serial if attempts else 0)
        rig.skipped += 4
        rig.backend.sync("n0", replace(request, sequence=sequence, report=report))
        observed = rig.backend.observe()
        taken = step(lab.desired, observed, observed.at, CALENDAR, StepOptions())
        rig.commit(*taken.events)
        starts += sum(isinstance(event, e.Started) for event in taken.events)
    assert starts > 3


def test_a_server_answers_the_protocol_version_before_its_own_and_refuses_an_older_one(rig, monkeypatch):
    rig.manage()
    request = replace(rig.n0.session.request(), version=2)
    monkeypatch.setattr("reconciler.wire.sync.VERSION", 3)
    reply = rig.backend.sync("n0", request)
    assert (reply.version, reply.assignment.version) == (2, 2)
    with pytest.raises(
        ReconcilerError, match="n0 speaks protocol version 1, and the server needs 2 or later"
    ):
        rig.backend.sync("n0", replace(request, version=1))
