"""What a plan says of windows, reservations and expected starts. The lab's clock begins on Thursday 1970-01-01."""

import msgspec
import pytest

from reconciler.control.applying.plan import review_change
from reconciler.control.authoring.validate import PullRequest
from reconciler.render.plan_json import plan_json
from reconciler.render.plan_markdown import SIMULATE_MARKER, plan_markdown
from reconciler.render.plan_text import plan_text
from tests.support.clusters import HOUR, Lab

WINDOW = {"window": {"cron": "0 22 * * 6", "duration": "6h"}}
UPGRADE = {"id": "driver", "run": ["upgrade"]}


def applied(lab):
    lab.put("Cluster", "lab", timeZone="Asia/Tokyo").settle()
    return lab.desired


def review(lab, base=None):
    change = PullRequest(lab.load(), base, "c0ffee" if base else "", (), [])
    return review_change(change, lab.observed, None, "snapshot").review


def text(found):
    return "\n".join(" ".join(line.split()) for line in plan_text(found))


def moves(found):
    listed = msgspec.to_builtins(plan_json(found))["movedStarts"]
    return {each["job"]: each["seconds"] for each in listed}


def test_a_window_is_a_disruption_of_the_change_that_needs_it():
    lab = Lab().pool(count=3, rollout=WINDOW).projects(a=3)
    base = applied(lab.job("a/long").job("a/firm", preemptible=False).job("a/short", timeout="1h"))
    found = review(lab.put("NodePool", "gpu", maintenance=UPGRADE), base)
    assert (
        "the window of gpu opens Sat 1970-01-03 22:00 JST, for 6h\n"
        "3 nodes drained then: maintenance driver (gpu-0, gpu-1, gpu-2)\n"
        "1 job would be stopped then: a/long\n"
        "the drains would wait for 1 job: a/firm\n"
    ) in text(found).partition("Disruptions")[2]
    assert "Plan: no changes now; in a window, 3 nodes to drain and 1 job to stop." in text(found)
    comment = plan_markdown(found)
    assert "| `a/long` | `gpu` | is stopped |" in comment
    assert "Sat 1970-01-03 22:00 JST" in comment
    assert comment.endswith(SIMULATE_MARKER)

    base = applied(lab)
    later = review(lab.put("Project", "a", members=["ann"]), base)
    assert "Disruptions" not in text(later)
    assert "waits for its window, which opens Sat 1970-01-03 22:00 JST" in text(later)
    assert SIMULATE_MARKER not in plan_markdown(later)


def test_a_reservation_says_whose_guarantee_it_cuts_into():
    lab = Lab().pool(gpus=4).projects(a=0, b=4).job("b/firm", gpus=2, preemptible=False)
    base = applied(lab)
    lab.put("Reservation", "paper", project="a", gpus=3, start="1971-05-10 09:00", end="1971-05-17 09:00")
    found = review(lab, base)
    for shown in (text(found), plan_markdown(found)):
        assert "from Mon 1971-05-10 09:00 JST to Mon 1971-05-17 09:00 JST" in shown
        assert "cuts 3 GPUs in the group default from the guarantee of b (quota 4)" in shown
        assert "1 GPU can't be guaranteed" in shown
        assert "1 reservation cutting into quotas" in shown

    base = applied(lab)
    assert "cutting into quotas" not in text(review(lab.put("Project", "a", members=["ann"]), base))
    assert "cutting into quotas" in text(review(lab.put("Reservation", "paper", gpus=4), base))


@pytest.fixture
def queue():
    lab = Lab().pool().projects(a=1).job("a/running", timeout="2h")
    applied(lab)
    return lab.job("a/first", timeout="1h", priority=-1).job("a/second", timeout="3h", priority=-2)


def test_expected_starts_are_shown_only_where_something_is_known(queue):
    assert "a/second in 3h (Thu 1970-01-01 12:16 JST)" in text(review(queue))
    assert "| in 3h (Thu 1970-01-01 12:16 JST) |" in plan_markdown(review(queue))
    lab = Lab().pool().projects(a=1).jobs("a", 2)
    base = applied(lab)
    endless = review(lab.put("Job", "a/a2", priority=1), base)
    assert moves(endless) == {"a/a1": None, "a/a2": None}
    assert "Expected" not in text(endless)
    assert "Likely" not in plan_markdown(endless)


def test_a_change_of_order_moves_both_and_one_that_affects_nobody_moves_nobody(queue):
    base = applied(queue)
    assert moves(review(queue.put("Project", "a", members=["ann"]), base)) == {}
    found = review(queue.put("Job", "a/first", priority=-3), base)
    assert moves(found) == {"a/first": 3 * HOUR, "a/second": -HOUR}
    assert "a/first 3h later in 2h (" in text(found)
    assert "2 expected starts moved" in text(found)
    assert "| `a/second` | 1h sooner |" in plan_markdown(found)


def test_a_start_may_move_to_now_or_out_of_sight(queue):
    base = applied(queue)
    found = review(queue.put("Job", "a/first", timeout=None), base)
    assert moves(found) == {"a/second": None}
    assert "a/second no longer known in 3h (Thu 1970-01-01 12:16 JST) unknown" in text(found)
    endless = queue.desired
    assert "a/second now known" in text(review(queue.put("Job", "a/first", timeout="1h"), endless))
    queue.delete("Job", "a/running")
    assert moves(review(queue, base)) == {"a/first": -2 * HOUR, "a/second": -2 * HOUR}
