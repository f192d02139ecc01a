"""The server and its agents under every fault at once. `world.py` runs more seeds from the command line."""

from collections import Counter

import pytest
from msgspec.structs import replace

from reconciler.agent import runs
from reconciler.backends.agents.liveness import AgentConnection
from reconciler.backends.clock import WriterClock
from reconciler.control.applying import idle_watch
from reconciler.model.jobs import Job, Launch, Request, Terms
from reconciler.planning.jobs import deferrals, lifecycle, schedules, starts
from reconciler.planning.jobs.stops import stop
from reconciler.planning.nodes import health, silent_nodes, transitions
from reconciler.planning.nodes.goals import Goal
from reconciler.scheduling.reserved_turns import ReservedTurns
from reconciler.store import database
from tests.simulation.rules import InvariantBroken
from tests.simulation.world import simulate, simulated

SEEDS = 150


def test_the_rules_hold_through_a_storm_and_the_cluster_comes_to_rest():
    seen = sum(map(simulate, range(SEEDS)), Counter())
    expected = {"crash: agent", "crash: server", "full disk", "restore", "Lost", "Returned", "overlap"}
    expected |= {"OperatorCordoned", "reset: failed", "stop: drain", "stop: lost", "stop: timeout"}
    expected |= {"Restored", "Adopted", "CutOff", "NodeForgotten", "ClockStepped"}
    expected |= {"upgrade: server", "upgrade: agent", "Received", "Retried", "stop: cancelled"}
    expected |= {"started after a parent", "started after a matrix", "ran again", "made up a run"}
    expected |= {"began in a window", "displaced for a reservation", "stop: reclaim"}
    expected |= {"stop: idle", "lifted: busy", "lifted: unknown", "Reopened", "failing beyond the budget"}
    assert expected <= seen.keys()


def test_checkpoints_follow_their_jobs_through_a_storm():
    faults = ["move", "move", "move", "partition", "agent", "server", "disk"]
    seen = sum((simulate(seed, faults) for seed in range(32)), Counter())
    assert {"resumed elsewhere", "move: cut", "stop: folder"} <= seen.keys()


def test_a_gang_whose_failure_a_restore_has_lost_runs_again():
    assert simulate(10079)["restore"]


def test_a_seed_repeats_itself():
    assert simulate(4) == simulate(4)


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


def _admit_any(peer, request):
    peer.session = request.session
    return True


def _read_the_wall(clock):
    return clock._wall(), 0.0


def _deadline_by_our_clock(world, job, attempt, statuses):
    return attempt.started_at + job.terms.timeout if job and job.terms.timeout else None


def _stop_at_once(world, name, leave=silent_nodes._leave_node):
    leave(world, name)
    for job_id in sorted(world.stranded):
        stop(world, job_id, "lost")


def _take_unknown_for_zero(sample, serial, rank, utilisations=idle_watch._utilisations):
    return [each or 0 for each in utilisations(sample, serial, rank)]


def _close_all(world, failing, allowed, close=health._close):
    close(world, failing, len(failing))


def _drop_the_timeout(run, control, set_control=runs.SupervisedRun.set_control):
    set_control(run, replace(control, timeout=None))


def _migrate_and_lose_outcomes(connection):
    database._add_removed_jobs(connection)
    connection.execute("DELETE FROM jobs WHERE CAST(body AS TEXT) LIKE '%outcome%'")


def _schedule_from_earlier(world, job, schedule, after, schedule_next=schedules._schedule):
    return schedule_next(world, job, schedule, after - 20)


_MIGRATIONS = (database._add_summaries, _migrate_and_lose_outcomes, database._add_submissions)
_CLOCK = ["server's clock"]

BUGS = {  # where it is planted, the faults that bring it out, and the rule that it breaks
    "a drain doesn't wait": ((transitions, "is_empty", lambda *_: True), ["nodes"], "hook|drain|to rest"),
    "a late report counts": ((AgentConnection, "admit", _admit_any), ["jobs"], "signalled|is kept"),
    "nothing is restored": ((lifecycle, "restore", lambda *_: None), ["jobs"], "runs again|its attempts"),
    "a uid is ignored": (
        (lifecycle, "is_record_of", lambda *_: True),
        ["jobs"],
        "uid|is wanted|job's record",
    ),
    "a lost job is stopped at once": (
        (silent_nodes, "_leave_node", _stop_at_once),
        ["partition"],
        "for another",
    ),
    "nothing is adopted": ((lifecycle, "adopt_if_back", lambda *_: None), ["outage"], "adopted|stranded"),
    "an outage gets no longer": ((silent_nodes, "_notice_cut_off", lambda _: None), ["outage"], "six times"),
    "a clock step isn't stored": ((WriterClock, "_read", _read_the_wall), ["jobs", *_CLOCK], "30 days"),
    "timeouts by the server's clock": (
        (lifecycle, "_deadline", _deadline_by_our_clock),
        _CLOCK,
        "ordered early",
    ),
    "timeouts by the agent's clock": (
        (runs.SupervisedRun, "set_control", _drop_the_timeout),
        ["agent's clock"],
        "comes early",
    ),
    "a folder stays unsaid": ((starts, "plan_move", lambda *_: starts.NO_MOVE), ["move"], "last checkpoint"),
    "any ending will do": (
        (deferrals, "_is_met", lambda world, parent, _: world.parents.verdict(parent.job) != "unfinished"),
        ["times"],
        "before its parents",
    ),
    "a time runs twice": ((schedules, "_schedule", _schedule_from_earlier), ["times"], "runs twice"),
    "a window is ignored": ((Goal, "waits_for_window", lambda *_: False), ["times", "nodes"], "its window"),
    "a reservation takes nothing": ((ReservedTurns, "take_all", lambda _: False), ["times"], "is delivered"),
    "unknown is idle": ((idle_watch, "_utilisations", _take_unknown_for_zero), ["use"], "never idle"),
    "checks have no budget": ((health, "_close", _close_all), ["check"], "than the budget"),
    "a migration loses records": (
        (database.FORMAT, "migrations", _MIGRATIONS),
        ["upgrade"],
        "changes no record",
    ),
}


@pytest.mark.parametrize(("bug", "faults", "rule"), BUGS.values(), ids=BUGS)
def test_it_notices_a_planted_bug(monkeypatch, bug, faults, rule):
    monkeypatch.setattr(*bug)
    with pytest.raises(InvariantBroken, match=rule):
        for seed in range(SEEDS):
            simulate(seed, faults)
