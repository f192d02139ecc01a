"""What well-behaved nodes would report: hooks succeed, stopped jobs exit, folders move, and no job ends by itself.

A health check that fails is taken to pass once its node has been reset.

Plans and simulations call this between steps, in place of a back end.
"""

from collections.abc import Container, Iterable

from msgspec.structs import replace

from reconciler.model import events as e
from reconciler.model.desired import DesiredState
from reconciler.model.hardware import Hardware
from reconciler.model.health_checks import checks_of
from reconciler.model.node_reports import CheckResult, NodeReport, ReplicaStatus, ResetStatus
from reconciler.model.observed import Observed
from reconciler.model.plan import Action
from reconciler.planning import queries
from reconciler.planning.jobs.endings import has_ended
from reconciler.planning.jobs.folder_moves import predict_arrival
from reconciler.planning.jobs.stops import stop
from reconciler.planning.nodes.evictions import leaving_pods, repelled_by
from reconciler.planning.nodes.node_info import rollout_of
from reconciler.planning.world import World

_COMMONEST = (e.Submitted, e.Started, e.Ended)  # quicker to rule out than by `isinstance`


def predict(world: World, events: Iterable[e.Event] | None = None, lingering: Container[str] = ()) -> None:
    """Adds the reports that these events call for; with None, every report that the records still wait for.

    The jobs that are `lingering` don't exit yet.
    """
    if events is None:
        jobs, nodes = list(world.records.jobs), list(world.records.nodes)
    else:
        jobs, named = [], dict[str, None]()
        for event in events:
            if type(event) is e.StopOrdered or (type(event) is e.Started and event.folder_from):
                jobs.append(event.job)
            elif type(event) not in _COMMONEST and isinstance(event, e.NodeEvent):
                named[event.node] = None
        nodes = list(named)
    for job_id in jobs:
        if (
            job_id not in lingering
            and (record := world.records.jobs.get(job_id))
            and (attempt := record.attempt)
        ):
            if attempt.stop:
                end_attempt(world, job_id, interrupted=True)
            elif attempt.folder_from:
                predict_arrival(world, job_id, attempt)
    for name in nodes:
        _answer(world, name)


def end_attempt(world: World, job_id: str, *, interrupted: bool, timed_out: bool = False) -> None:
    """Its replicas exit: on a signal, or by themselves with success."""
    attempt = world.records.jobs[job_id].attempt
    assert attempt
    for rank, placement in enumerate(attempt.placements):
        report = world.reports.get(placement.node)
        if report and report.ready and not has_ended(world.replica(placement.node, attempt.serial, rank)):
            code = None if interrupted else 0
            status = ReplicaStatus(
                attempt.serial, rank, "exited", code, interrupted, timed_out=timed_out, ended_at=world.now
            )
            world.report_replica(job_id, placement.node, status)


def end_wait(world: World, name: str) -> list[Action]:
    """As if what holds this node's drain had passed: others' work ends, and so do our jobs, or the drain times out."""
    report = world.reports[name]
    guests = tuple(replace(each, obstacle="") for each in report.guests if not each.bare)
    world.report(name, replace(report, foreign=(), guests=guests))
    world.actions = []
    for job in queries.running_on(world, name):
        if job.preemptible:
            continue
        is_evicted = rollout_of(world.records.nodes[name], world.goals[name]).on_timeout == "evict"
        if is_evicted:
            stop(world, job.id, "drain")
        end_attempt(world, job.id, interrupted=is_evicted)
    _answer(world, name)
    return world.actions


def _answer(world: World, name: str) -> None:
    report, record = world.reports.get(name), world.records.nodes.get(name)
    if report is None or record is None or not report.ready:
        return
    answer = report
    if report.serial < record.serial:
        answer = replace(answer, serial=record.serial, carried_labels=record.labels)
    if report.guests and (gone := {*leaving_pods(report, record), *repelled_by(record.taints, report)}):
        answer = replace(answer, guests=tuple(guest for guest in report.guests if guest not in gone))
    if record.phase == "resetting" and record.order and not answer.guests:
        known = report.reset
        if not (known and known.serial == record.order.serial and known.state == "failed"):
            answer = replace(answer, reset=ResetStatus(record.order.serial, "done", "verify"))
            if record.failed_checks:
                checks = checks_of(world.desired, record)
                answer = replace(answer, checks=tuple(CheckResult(x.name, x.fingerprint) for x in checks))
            if any(undo.policy.schedule == "mig" for undo in record.order.undo):
                answer = replace(answer, hardware=_out_of_mig_mode(answer.hardware))
    if answer is not report:
        world.report(name, answer)


def _out_of_mig_mode(hardware: Hardware) -> Hardware:
    if all(gpu.mig != "on" for gpu in hardware.gpus):
        return hardware
    return replace(hardware, gpus=tuple(replace(gpu, mig="off") for gpu in hardware.gpus))


def with_simulated_nodes(observed: Observed, desired: DesiredState) -> Observed:
    """The local back end's nodes are whatever the repo says, so they change with it."""
    if observed.target.backend != "local" or not desired.machines:
        return observed
    nodes = {}
    for name, machine in desired.machines.items():
        report = observed.nodes.get(name) or NodeReport(machine.hardware, working_folders="shared")
        nodes[name] = replace(report, hardware=machine.hardware, labels=machine.labels, retired=False)
    return replace(observed, nodes=retire_others(observed, nodes))


def retire_others(observed: Observed, nodes: dict[str, NodeReport]) -> dict[str, NodeReport]:
    """A machine that is no longer wanted stays until it has been drained and released."""
    others = (name for name in observed.nodes if name not in nodes and name in observed.records.nodes)
    return nodes | {name: replace(observed.nodes[name], retired=True) for name in others}
