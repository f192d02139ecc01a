"""What `explain` says of a job or a node: why it is where it is, and what would change that."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from reconciler.model import views as v
from reconciler.model.gpu_map import GpuPiece
from reconciler.model.jobs import Job
from reconciler.model.membership import policy_labels
from reconciler.model.names import natural_key
from reconciler.model.records import JobRecord
from reconciler.planning import queries
from reconciler.planning.blockers import Blocker, Blockers
from reconciler.planning.world import World
from reconciler.reports.deferral_reasons import has_failed, unmet_parents
from reconciler.reports.health import check_views, health_reason
from reconciler.reports.idle_notes import way_back
from reconciler.reports.outlook import outlook
from reconciler.reports.pending_reasons import describe_exclusion, describe_gpus
from reconciler.reports.remedies import as_advice, remedies
from reconciler.reports.suspect_nodes import suspect_nodes
from reconciler.reports.views import job_views, node_view


def explain_job(
    present: World, stepped: World, job_id: str, events: tuple[v.EventView, ...], *, applied: bool
) -> v.JobExplanation:
    """The job's state is read from `present`. The rest is from `stepped`: the same cluster after one more step."""
    view = next(job_views(present, [job_id], stepped))
    standings = tuple(queries.job_standings(stepped, job_id))
    found = v.JobExplanation(view, applied, len(stepped.reports), (), standings, (), (), events, "", None)
    found = replace(found, time_zone=stepped.desired.cluster.time_zone)
    if view.state == "suspended" and not present.jobs[job_id].suspend:
        return replace(found, suggestions=(way_back(job_id),))
    if view.state == "suspended":
        return replace(found, suggestions=(as_advice(present.jobs[job_id], "remove `suspend: true`"),))
    if view.state == "failed":
        replica = f" --replica {view.failed_replica}" if view.failed_replica else ""
        advice = (
            f"see `reconciler logs {job_id}{replica}`; `reconciler retry {job_id}` runs it again as it is"
        )
        return replace(found, suggestions=(advice,))
    if view.state == "cancelled":
        return replace(found, suggestions=(f"`reconciler retry {job_id}` queues it again",))
    record = stepped.records.jobs.get(job_id)
    if view.state == "pending" and record and (not record.attempt or record.attempt.stranded):
        return _explain_pending(stepped, stepped.jobs[job_id], record, found)
    return found


def _explain_pending(world: World, job: Job, record: JobRecord, found: v.JobExplanation) -> v.JobExplanation:
    if record.is_deferred:
        return replace(found, suggestions=tuple(_ends_of_deferral(world, job, record)))
    blocker = Blockers(world).of(job.id, job, record)
    found = replace(found, ruled_out=tuple(_ruled_out(world, job, blocker)))
    if unmet := world.prerequisites.unmet(job):
        return replace(found, suggestions=(f"fix what makes every node refuse it: {unmet}",))
    if record.probation and record.probation.until:
        fix = "`run` it anew once it is fixed" if job.owner else "fix the job: an edit ends its probation"
        advice = f"see `reconciler logs {job.id}`, and {fix}"
        found = replace(found, suggestions=(advice,))
    if record.claim or record.not_before:
        return found
    may_start = blocker.cause != "nodes" and not world.paused
    waits_for, until = outlook(world, job) if may_start else ("", None)
    reason = found.job.reason
    needs_an_end = may_start and not until and blocker.cause == "room"
    if needs_an_end and not queries.is_within_quota(world, job):
        reason += f"; it is beyond the quota of {job.project}, and waits for other jobs to end"
    return replace(
        found,
        job=replace(found.job, reason=reason),
        ahead=tuple(dict.fromkeys(queries.jobs_ahead(world, job))),
        suggestions=found.suggestions or tuple(remedies(world, job, blocker)),
        waits_for=waits_for,
        waits_until=until,
    )


def _ends_of_deferral(world: World, job: Job, record: JobRecord) -> Iterator[str]:
    if record.next_run is not None:
        yield f"`reconciler retry {job.id}` runs it now"
    for parent in unmet_parents(job, record) if record.awaits_parents else ():
        if has_failed(world, parent):
            failed_only = " --failed" * (
                parent.job not in world.jobs and not world.parents.tally(parent.job)["cancelled"]
            )
            yield f"`reconciler retry {parent.job}{failed_only}`: this job goes on once that has succeeded"


def _ruled_out(world: World, job: Job, blocker: Blocker) -> Iterator[v.RuledOut]:
    if unmanaged := len(world.reports) - queries.nodes_in_pools(world):
        yield v.RuledOut("in no pool", unmanaged)
    exclusions, busy = queries.exclusions(world, job.terms, blocker.checkpoint_on, blocker.needs_a_fill)
    for each in exclusions:
        yield v.RuledOut(describe_exclusion(each.cause, job.terms), each.nodes)
    wanted = {
        "gpus": describe_gpus(job.terms.request),
        "cpu": "its CPU",
        "memory": "its memory",
        "pods": "one more Pod",
    }
    for resource, nodes in busy.items():
        yield v.RuledOut(f"too busy for {wanted[resource]}", nodes)


def explain_node(world: World, name: str, reason: str, events: tuple[v.EventView, ...]) -> v.NodeExplanation:
    """`reason` is what the node's transition waits for, if anything."""
    view, record, goal = node_view(world, name), world.records.nodes.get(name), world.goals[name]
    if not reason and not goal.pool:
        reason = "it is in no pool, so it is left alone and gets no jobs"
    elif not reason and goal.settings.state != "active":
        reason = f"its state in the repo is {goal.settings.state}"
    if not reason and goal.foreign_cordon:
        reason = "somebody else has cordoned it, and only they lift that"
    if goal.operator_cordon:
        cordon = f"an administrator has cordoned it, which `reconciler uncordon {name}` undoes"
        reason = f"{reason}; {cordon}" if reason else cordon
    view = replace(view, suspect=suspect_nodes(world).get(name))
    suspect = view.suspect and f"it may be faulty: {view.suspect}"
    reason = "; ".join(filter(None, (reason, health_reason(world, name), suspect)))
    pieces = queries.gpu_pieces(world, name)
    gpus = tuple(
        v.GpuView(at, gpu.uuid, gpu.model, gpu.memory, view.gpus_unusable.get(at), _uses(pieces[at]))
        for at, gpu in enumerate(world.reports[name].hardware.gpus)
    )
    hook_output = record.failure.output if record and record.failure else ""
    origins = tuple(_origins(world, name, view.labels))
    held_for = sorted(each for each, job in world.records.jobs.items() if job.hold and name in job.hold.nodes)
    checks, zone = tuple(check_views(world, name)), world.desired.cluster.time_zone
    return v.NodeExplanation(view, reason, hook_output, origins, gpus, tuple(held_for), events, checks, zone)


def _uses(pieces: Iterable[GpuPiece]) -> tuple[v.GpuUse, ...]:
    uses = (v.GpuUse(each.job, each.share, each.profile) for each in pieces if each.job)
    return tuple(sorted(uses, key=lambda each: natural_key(each.job)))


def _origins(world: World, name: str, labels: dict[str, str]) -> Iterator[v.LabelOrigin]:
    """Where each label was set. Of the layers that set one, the last wins."""
    desired, report, goal = world.desired, world.reports[name], world.goals[name]
    layers = [("detected", report.hardware.detected_labels()), ("the agent's labels", report.labels)]
    if pool := goal.pool:
        layers.append((f"Cluster {desired.cluster.name}", desired.cluster.labels))
        for key, value in pool.labels.items():
            layers.append((f"NodePool {pool.label_origins.get(key, pool.name)}", {key: value}))
        layers.append((f"Node {name}", goal.settings.labels))
        named = pool.policy.name
        policy = f"GpuPolicy {named}" if named else f"NodePool {pool.name}, which has no policy"
        layers.append((policy, policy_labels(desired.cluster, pool.policy)))
    for key, value in labels.items():
        sources = [(origin, layer[key]) for origin, layer in layers if key in layer]
        if sources and sources[-1][1] == value:
            overrides = tuple(f"{each} from {by}" for by, each in sources[:-1])
            yield v.LabelOrigin(key, value, sources[-1][0], overrides)
        else:
            yield v.LabelOrigin(key, value, "an earlier revision, or an edit on the node", ())
