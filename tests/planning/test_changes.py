from msgspec.structs import astuple

from reconciler.calendars import CALENDAR
from reconciler.repo.load import load
from reconciler.reports.desired_diff import changes
from tests.repo.helpers import BASE, doc, job, write


def test_edits_of_fair_share_and_checkpoints_are_shown_and_disrupt_nothing(tmp_path):
    base = load(write(tmp_path, BASE | {"job": job()})).require()
    cluster = doc("Cluster", "lab", "fairShare: {maxWorkLost: 30m, patience: 0, halfLife: 7d}")
    new = load(write(tmp_path, {"cluster": cluster, "job": job("checkpointEvery: 30m")})).require()
    found = changes(base, new, CALENDAR)
    assert [astuple(field) for change in found for field in change.fields] == [
        ("fairShare.maxWorkLost", "1 GPU-hour", "0.5 GPU-hours"),
        ("fairShare.patience", "1d", "0s"),
        ("fairShare.halfLife", "", "7d"),
        ("checkpointEvery", "", "30m"),
    ]
    assert [change.disruption for change in found] == ["", ""]
