"""What a node says of a working folder may name its files. tests/fleet/test_every_route.py has the other leaks."""

import msgspec

from reconciler.control.inspecting import hiding
from reconciler.control.inspecting.snapshots import snapshot_of
from reconciler.model import events as e
from reconciler.model.hardware import Hardware
from reconciler.model.jobs import Request, Terms
from reconciler.model.node_reports import NodeReport, ReplicaStatus
from reconciler.model.observed import Observed, Target
from reconciler.model.records import JobRecord, Placement, Records
from reconciler.reports.event_text import event_views

CAUSE = "can't read 'hush.pt'"


def test_only_members_learn_from_events_why_a_folder_stays():
    started = e.Started(
        "p/a", 2, Terms(Request()), (Placement("n0", ()),), 30, "default", 0, folder_left=CAUSE
    )
    log = [e.LoggedEvent(1, 0, e.FolderMeasured("p/a", CAUSE)), e.LoggedEvent(2, 0, started)]
    for own, quoted in (({"p"}, 2), ({"q"}, 0)):
        assert str(hiding.in_log(log, own)).count("hush") == quoted
        assert str(hiding.in_events(event_views(log), own)).count("hush") == quoted


def test_a_snapshot_says_only_that_a_folder_stays():
    report = NodeReport(Hardware((), 0, 0), replicas=(ReplicaStatus(1, 0, "running", folder_stays=CAUSE),))
    records = Records(jobs={"p/a": JobRecord(1, "", 0, folder_stays=CAUSE)})
    snapshot = snapshot_of(Observed(Target("lab", "agents", ""), 0, {"n0": report}, records))
    assert snapshot.records.jobs["p/a"].folder_stays and snapshot.nodes["n0"].replicas[0].folder_stays
    assert b"hush" not in msgspec.json.encode(snapshot)
