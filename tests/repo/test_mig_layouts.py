"""What `validate` and an offline plan make of MIG layouts, with no card to ask."""

import pytest

from reconciler.calendars import CALENDAR
from reconciler.reports.forecast import forecast
from tests.support.clusters import Lab, starts


def lab_with(model, memory, layout):
    lab = Lab().projects(a=1).put("GpuPolicy", "p", schedule="mig", migProfiles=layout.split())
    if model is None:
        return lab.put("NodePool", "gpu", nodes=["gpu-*"], gpuPolicy="p")
    return lab.pool(machine={"gpuModel": model, "gpuMemory": memory}, gpuPolicy="p")


@pytest.mark.parametrize(
    ("model", "memory", "layout"),
    [
        ("B200", "180Gi", "3g.90gb 2g.45gb 1g.23gb 1g.23gb"),
        ("A100", "40Gi", "1g.5gb+me 1g.5gb"),
        ("A30", "24Gi", "2g.12gb+me 1g.6gb 1g.6gb"),
        ("GB200", "189Gi", "1g.24gb " * 7),
        ("GB300", "278Gi", "3g.126gb 1g.31gb"),  # as another driver names them
        ("X900", "400Gi", "3g.200gb 2g.100gb 1g.50gb 1g.50gb+me"),
        ("X900", "288Gi", "1g.36gb " * 7),  # a known card has this name, for a profile that fits four times
        ("X900", "80Gi", "3g.40gb 3g.40gb"),
    ],
)
def test_a_layout_that_the_card_has_or_may_have_is_valid_and_takes_jobs(model, memory, layout):
    lab = lab_with(model, memory, layout)
    for number, name in enumerate(layout.split()):
        lab.job(f"a/{number}", resources={"migProfile": name}, preemptible=False)
    assert not lab.load().diagnostics
    assert len(starts(forecast(lab.desired, lab.observed, lab.now, CALENDAR).plan)) == len(layout.split())


@pytest.mark.parametrize(
    ("model", "memory", "layout", "cause"),
    [
        (None, None, "1g.10gb " * 8, "slices"),
        (None, None, "3g.90gb 3g.90gb 1g.23gb", "slices"),
        (None, None, "4g.200gb " * 3, "slices"),
        (None, None, "1g.10gb+me 1g.10gb+me", "media engines"),
        (None, None, "1g.24gb+me.all 1g.24gb", "media engines"),
        (None, None, "3g.90gb 1g.10gb", "different GPU models"),
        ("B200", "180Gi", "1g.10gb", "it has 1g.23gb"),
        ("A100", "80Gi", "2g.21gb", "it has 1g.10gb"),
        ("A100", "80Gi", "1g.20gb " * 5, "can't be split"),
        ("Tesla T4", "16Gi", "1g.5gb", "doesn't support MIG"),
        ("L40S", "48Gi", "1g.6gb", "doesn't support MIG"),
    ],
)
def test_a_layout_that_cant_be_is_an_error(model, memory, layout, cause):
    [problem] = lab_with(model, memory, layout).load().diagnostics
    assert problem.code == "mig-layout" and cause in f"{problem.message} {problem.hint}"
