"""The planner is broken on purpose, one way at a time, and the checker has to notice."""

import ast
from pathlib import Path

import pytest

from reconciler.planning import budget, forecast, transitions
from reconciler.scheduling import accounts, claimant, displacement, ledger, node_sets, scheduler, sparing
from tests.support import checker
from tests.support.clusters_random import RandomLab


def forget_bookings(patch):
    patch.setattr(ledger.Ledger, "take", lambda self, spot: None)
    patch.setattr(ledger.Ledger, "give", lambda self, spot: None)


def ignore_constraints(patch):
    patch.setattr(node_sets.LabelIndex, "selected", lambda self, selector: -1)


def ignore_taints(patch):
    patch.setattr(node_sets.LabelIndex, "repelling", lambda self, tolerations: {})


def spare_nobody(patch):
    patch.setattr(displacement._Search, "_dearest_first", lambda self, victims: [])
    patch.setattr(displacement._Search, "_trim", lambda self, node, victims, room, had: victims)
    patch.setattr(sparing.Stops, "spare", lambda self: False)
    patch.setattr(sparing.Stops, "review", lambda self: False)


def forecast_one_step(patch):
    patch.setattr(forecast, "run_to_rest", lambda world, options: forecast.advance(world, options)[1])


def reclaim_from_anybody(patch):
    patch.setattr(claimant.Claimant, "may_take_from", lambda *_: True)


def ignore_limits(patch):
    patch.setattr(accounts.Account, "headroom", lambda self, preemptible: None)


def ignore_budgets(patch):
    patch.setattr(budget.Budgets, "_spent", lambda self, pool: False)


def skip_drains(patch):
    patch.setattr(transitions, "is_empty", lambda *_: True)


def skip_gangs(patch):
    take_turn = scheduler._Pass._take_turn
    patch.setattr(
        scheduler._Pass,
        "_take_turn",
        lambda self, turn: turn.ticket.job.terms.replicas == 1 and take_turn(self, turn),
    )


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (forget_bookings, "booked twice"),
        (ignore_constraints, "constraint"),
        (ignore_taints, "taint"),
        (spare_nobody, "wasted stop"),
        (forecast_one_step, "rest"),
        (reclaim_from_anybody, "unfair"),
        (ignore_limits, "limit"),
        (ignore_budgets, "budget"),
        (skip_drains, "order"),
        (skip_gangs, "idle"),
    ],
)
def test_the_checker_notices(fault, rule, monkeypatch):
    fault(monkeypatch)
    for seed in range(100):
        lab = RandomLab(seed)
        for _ in lab.rounds(7):
            _, lab.observed, violations = lab.checked_forecast()
            if rule in {each.rule for each in violations}:
                return
            if violations:
                break
    pytest.fail(f"no plan was found to break the rule {rule!r}")


def test_the_checker_imports_nothing_of_the_product():
    paths = list(Path(checker.__file__).parent.glob("checker*.py"))
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [line for line in imports if "reconciler" in line]
