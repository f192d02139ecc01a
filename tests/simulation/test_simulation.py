"""The server and its agents under every fault at once. `world.py` runs more seeds from the command line."""

from collections import Counter

import pytest

from reconciler.agent import session
from reconciler.backends.agents.liveness import AgentConnection
from reconciler.model.jobs import Job, Launch, Request, Terms
from reconciler.planning.nodes import transitions
from tests.simulation.rules import InvariantBroken
from tests.simulation.world import simulate, simulated

SEEDS = 200


@pytest.mark.parametrize("first", range(0, SEEDS, 100))
def test_the_rules_hold_through_a_storm_and_the_cluster_comes_to_rest(first):
    seen = sum(map(simulate, range(first, first + 100)), Counter())
    expected = {"crash: agent", "crash: server", "full disk", "restore", "Lost", "Returned", "overlap"}
    expected |= {"OperatorCordoned", "reset: failed", "stop: drain", "stop: lost", "stop: timeout"}
    assert expected <= seen.keys()


def test_a_seed_repeats_itself():
    assert simulate(3) == simulate(3)


def rollout(crash_at):
    """A gang that never ends and a job that fails, then a change of policy."""
    with simulated(1) as world:
        repo, world.crash_at = world.repo, crash_at
        jobs = [
            Job("a", "gang", Terms(Request(1), replicas=2), Launch(("work", "inf", "0")), "gang"),
            Job("b", "fails", Terms(Request(1)), Launch(("work", "4", "3")), "fails"),
        ]
        repo.jobs, repo.policies, repo.lost_after = {each.id: each for each in jobs}, ["whole"], 300
        repo.commit()
        world.come_to_rest()
        repo.policies.append("linked")
        repo.commit()
        world.come_to_rest()
        gang, fails = (world.observed.records.jobs[each.id] for each in jobs)
        return world.writes, (
            bool(gang.attempt),
            gang.retries,
            fails.outcome,
            fails.exit_code,
            fails.attempts,
        )


def test_a_crash_before_or_after_any_write_ends_as_no_crash_does():
    writes, end = rollout(None)
    assert writes > 100 and end == (True, 0, "failed", 3, 1)
    for crash_at in range(1, writes + 1):
        assert rollout(crash_at)[1] == end, crash_at


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (transitions, "is_empty", lambda *_: True),
        (session.SyncSession, "_follow_clock", lambda *_: None),
        (AgentConnection, "admit", lambda peer, request: setattr(peer, "session", request.session) or True),
    ],
    ids=["a drain doesn't wait", "the clocks are taken to agree", "a late report counts"],
)
def test_it_notices_a_planted_bug(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(InvariantBroken):
        for seed in range(SEEDS):
            simulate(seed)
