"""What every back end promises about its lease, its accepted state, its records and its history."""

import os
import threading

import pytest

from reconciler.model import events as e
from reconciler.model.desired import LastSeenRevision, Revision
from reconciler.model.errors import ReconcilerError
from reconciler.model.records import Records
from reconciler.planning.apply_event import record
from tests.backends.harness import PATIENCE, BackendDriver, accepted, job


def test_a_new_cluster_has_nodes_and_no_records(connect):
    backend = connect()
    observed = backend.observe()
    assert (sorted(observed.nodes), observed.records, observed.target) == (
        ["n0", "n1"],
        Records(),
        backend.target,
    )
    assert (backend.accepted(), backend.events()) == (None, [])


def test_a_second_writer_is_told_who_holds_the_lease(connect):
    with connect().lease(), pytest.raises(ReconcilerError, match=str(os.getpid())), connect().lease():
        pass
    with connect().lease():
        pass


@pytest.mark.parametrize(
    "write",
    [
        lambda backend: backend.accept(accepted(), ""),
        lambda backend: backend.commit([e.RepoChanged("x")], 0.0, 0),
        lambda backend: backend.save_last_seen(LastSeenRevision(Revision("/repo"), 1.0)),
        lambda backend: backend.wait(0),
        lambda backend: backend.forget(),
    ],
)
def test_writes_need_the_lease(connect, write):
    backend = connect()
    with backend.lease():
        pass
    with pytest.raises(ReconcilerError, match="lease"):
        write(backend)


def test_accept_is_compare_and_swap(connect, driver):
    first, second = accepted([job("a", "true")]), accepted([job("b", "true")])
    driver.backend.accept(first, "")
    with pytest.raises(ReconcilerError, match="meanwhile"):
        driver.backend.accept(second, "")
    assert connect().accepted() == driver.backend.accepted() == first
    driver.backend.accept(second, first.desired.content_hash)
    assert connect().accepted() == driver.backend.accepted() == second


def test_state_refuses_another_cluster(connect):
    backend = connect()
    with backend.lease():
        BackendDriver(backend).accept()
        with pytest.raises(ReconcilerError, match="'lab', not 'other'"):
            BackendDriver(backend).accept(cluster="other")
    other = connect("other")
    for read in (other.observe, other.accepted, other.events):
        with pytest.raises(ReconcilerError, match="'lab', not 'other'"):
            read()
    with pytest.raises(ReconcilerError, match="'lab', not 'other'"), other.lease():
        other.forget()
    assert backend.accepted() == accepted()


def test_the_first_accept_names_a_cluster_that_was_opened_without_one(connect):
    backend, refused = connect(""), LastSeenRevision(Revision("/repo"), 1.0, refusal="it doesn't load")
    with backend.lease():
        assert (backend.target.cluster, backend.attempted()) == ("", None)
        backend.save_last_seen(refused)
        assert (backend.target.cluster, backend.accepted()) == ("", None)
        BackendDriver(backend).accept()
        assert backend.target.cluster == backend.observe().target.cluster == "lab"
        with pytest.raises(ReconcilerError, match="'lab', not 'other'"):
            BackendDriver(backend).accept(cluster="other")
    assert (connect("").target.cluster, connect().attempted()) == ("lab", refused)


def test_an_interrupt_ends_the_wait_in_progress_or_the_next(driver):
    driver.accept()
    driver.commit(e.Relabelled("n0", "pool", {}, ()))
    driver.until(lambda: driver.report().serial == 1)
    driver.backend.wait(0)
    waiter = threading.Thread(target=driver.backend.wait, args=(600,), daemon=True)
    waiter.start()
    waiter.join(0.1)
    assert waiter.is_alive()
    driver.backend.interrupt()
    waiter.join(PATIENCE)
    assert not waiter.is_alive()
    driver.backend.interrupt()
    driver.backend.wait(600)


def test_stored_records_are_those_that_record_gives(connect, driver):
    a, b = job("a", "true"), job("b", "true")
    driver.accept(a, b)
    batches = [
        [e.RepoChanged("x"), *driver.start_events(a), e.Submitted(b.id, b.run_hash, b.terms)],
        [e.Cordoned("n0", "test"), e.Relabelled("n1", "pool", {"k": "v"}, ()), e.Forgotten(b.id)],
        [e.Released("n1"), e.MixCounted(((a.terms.request, 2),))],
    ]
    expected = Records()
    for now, batch in enumerate(batches):
        driver.backend.commit(batch, float(now), expected.counters.serial)
        for event in batch:
            record(expected, event, float(now))
        assert connect().observe().records == driver.records() == expected


def test_a_commit_from_old_records_changes_nothing(connect, driver):
    driver.commit(e.RepoChanged("x"))
    with pytest.raises(ReconcilerError, match="changed after"):
        driver.backend.commit([e.Cordoned("n0", "late")], 0.0, 0)
    assert connect().observe().records.nodes == driver.records().nodes == {}
    assert len(driver.backend.events()) == 1


def test_a_commit_is_all_or_nothing(connect, driver):
    with pytest.raises(KeyError):
        driver.commit(e.Cordoned("n0", "test"), e.Forgotten("p/unknown"))
    assert connect().observe().records == driver.records() == Records()
    assert driver.backend.events() == []


def test_observed_records_are_the_callers_to_keep(driver):
    before = driver.records()
    driver.commit(e.Cordoned("n0", "test"))
    assert before == Records()
    driver.records().nodes.clear()
    assert list(driver.records().nodes) == ["n0"]


def test_history_is_filtered_and_limited(connect, driver):
    a = job("a", "true")
    events = [
        e.Cordoned("n0", "x"),
        e.Submitted(a.id, "h", a.terms),
        e.Cordoned("n1", "y"),
        e.Uncordoned("n0"),
    ]
    driver.backend.commit(events, 7.0, 0)
    read = connect().events
    assert [(each.serial, each.at, each.event) for each in read()] == [
        (serial, 7.0, event) for serial, event in enumerate(events, 1)
    ]
    assert (read(before=4, limit=2), read(before=1)) == (read()[1:3], [])
    cases = [({"node": "n0"}, [1, 4]), ({"job": a.id}, [2]), ({"after": 2}, [3, 4]), ({"limit": 0}, [])]
    cases += [({"limit": 2}, [3, 4]), ({"node": "n0", "limit": 1}, [4]), ({"after": 10**30}, [])]
    for filters, serials in cases:
        assert [each.serial for each in read(**filters)] == serials


def test_a_node_carries_its_labels_and_keeps_them_once_released(connect, driver):
    driver.accept()
    driver.commit(e.Relabelled("n0", "pool", {"gpu.schedule": "share"}, ()))
    driver.until(lambda: driver.report().serial == 1)
    driver.commit(e.Released("n0"))
    driver.backend.wait(0)
    nodes = connect().observe().nodes
    assert (nodes["n0"].serial, nodes["n0"].carried_labels) == (1, {"gpu.schedule": "share"})
    assert (nodes["n1"].serial, nodes["n1"].carried_labels) == (0, {})
