"""Makes a plan: against a live back end, against a snapshot, or offline. It changes nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from reconciler.calendars import CALENDAR
from reconciler.control.applying.guards import (
    history_warnings,
    mass_removal_is_allowed,
    refuse_unsupported,
    wrong_backend,
)
from reconciler.control.authoring.validate import PullRequest, diagnostics_with_change, load_change
from reconciler.control.backend_choice import empty_cluster
from reconciler.control.inspecting.snapshots import read_snapshot
from reconciler.control.service import Service
from reconciler.model.desired import AppliedRevision, DesiredState
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.observed import Observed
from reconciler.model.plan import MovedStart, Pending, Plan
from reconciler.model.review import MASS_REMOVAL_TRAILER, Review
from reconciler.planning.guards import refuse_mig_change
from reconciler.planning.predict import with_simulated_nodes
from reconciler.planning.world import World
from reconciler.repo.checks import capacity
from reconciler.repo.checks.reservations import errors_on_cluster
from reconciler.repo.load import gc_paused, in_order, invalid
from reconciler.reports.desired_diff import changes, changes_sharing
from reconciler.reports.estimates.estimator import Estimator
from reconciler.reports.forecast import Forecast, forecast
from reconciler.reports.mass_removal import find_mass_removal
from reconciler.reports.moved_starts import moved_starts
from reconciler.reports.plan_warnings import unplaceable_jobs, without_disproved


class PlanResult(NamedTuple):
    """The plan as it is shown, and the cluster as it would be afterwards."""

    review: Review
    after: World


def make_plan(
    service: Service,
    folder: Path,
    revision: str | None,
    base: str | None,
    snapshot: Path | None,
    offline: bool,
) -> PlanResult:
    change = load_change(folder, revision, base, merged=True)
    desired = refuse_errors(change)
    if offline:
        return review_change(change, empty_cluster(desired), None, "offline")
    if snapshot:
        return review_change(change, read_snapshot(snapshot, desired.cluster.name), None, "snapshot")
    return review_change(change, *service.state(desired), "live")


def refuse_errors(change: PullRequest) -> DesiredState:
    raise_on_errors(change.diagnostics)
    return change.loaded.require()


def raise_on_errors(diagnostics: tuple[Diagnostic, ...]) -> None:
    if any(each.severity == "error" for each in diagnostics):
        raise invalid("the cluster repo", diagnostics)


def review_change(
    change: PullRequest,
    observed: Observed,
    accepted: AppliedRevision | None,
    source: Literal["live", "snapshot", "offline"],
) -> PlanResult:
    desired, revision, base = change.loaded.require(), change.loaded.revision, change.base
    last = base or (accepted.desired if accepted else None)
    diagnostics = diagnostics_with_change(last, change.loaded) if last and not base else change.diagnostics
    raise_on_errors(diagnostics)
    refuse_unsupported(desired, observed)
    real_nodes = with_simulated_nodes(observed, desired)
    raise_on_errors(errors_on_cluster(change.loaded.inventory, desired, last, real_nodes))
    with gc_paused():
        before = forecast(base, with_simulated_nodes(observed, base), observed.at, CALENDAR) if base else None
        observed = with_simulated_nodes(before.world.observed() if before else observed, desired)
        refuse_mig_change(desired, observed)
        plan, after = ahead = forecast(desired, observed, observed.at, CALENDAR)
        found = find_mass_removal(desired, last, observed, CALENDAR, ahead)
    removal = found.message if found else ""
    unplaceable: list[str] = []
    if source != "offline" and observed.nodes:
        # `validate` knows only the machines that the repo declares, so its checks are made again on those found.
        is_simulated = observed.target.backend == "local" and bool(desired.machines)
        noun = "simulated node" if is_simulated else "node"
        on_cluster = capacity.warnings_on_cluster(change.loaded.inventory, desired, observed.nodes, noun)
        diagnostics = in_order(
            [*(each for each in diagnostics if each.code not in capacity.CODES), *on_cluster]
        )
        if not is_simulated:
            diagnostics = without_disproved(diagnostics, plan, after)
            unplaceable = list(unplaceable_jobs(plan, after, diagnostics))
    warnings = [
        *change.notes,
        *_located(each for each in diagnostics if each.code != "stranded"),
        *unplaceable,
        *plan.warnings,
    ]
    if source != "offline" and (refusal := wrong_backend(desired, plan.target)):
        warnings.append(f"{refusal}, so `apply` refuses it here")
    if accepted and not base:
        warnings += history_warnings(accepted, revision, desired)
    since = change.base_commit or (accepted.revision.commit if accepted else "")
    if removal and mass_removal_is_allowed(revision, since, is_branch=bool(base)):
        warnings.append(f"mass removal, which a commit's trailer allows: {removal}")
        if base:
            warnings.append(f"a squash merge may keep only the title: end that with [{MASS_REMOVAL_TRAILER}]")
        removal = ""
    has_nodes = bool(observed.nodes) or source != "offline"
    with gc_paused():
        waiting, moved = _estimate_starts(ahead, before)
    plan = replace(plan, pending=waiting, warnings=tuple(warnings))
    earlier = base or DesiredState(desired.cluster, "")
    review = Review(
        plan if has_nodes else replace(plan, pending=(), projects=(), reservations=()),
        revision,
        desired.content_hash,
        source,
        change.base_commit,
        tuple(changes(earlier, desired, CALENDAR)) if base or source == "offline" else (),
        tuple(_located(each for each in diagnostics if each.code == "stranded")),
        removal,
        has_nodes,
        {name: node.pool for name, node in (observed.records.nodes | after.records.nodes).items()},
        desired.cluster.time_zone,
        moved,
        tuple(_same_windows(plan, before.plan)) if before else (),
        base is not None and changes_sharing(base, desired),
        tuple(_same_cuts(plan, before.plan)) if before else (),
    )
    return PlanResult(review, after)


def _estimate_starts(
    ahead: Forecast, before: Forecast | None
) -> tuple[tuple[Pending, ...], tuple[MovedStart, ...]]:
    """The base's estimates are made in just the same way, so that only the change can move a start."""
    estimator = Estimator(ahead.world)
    if before:
        estimator = Estimator(ahead.world, size=max(estimator.size, Estimator(before.world).size))
    estimates = estimator.starts([each.job for each in ahead.plan.pending])
    waiting = tuple(replace(each, estimated_start=estimates[each.job]) for each in ahead.plan.pending)
    if not before or before.world.content_hash == ahead.world.content_hash:
        return waiting, ()
    return waiting, tuple(moved_starts(before, ahead.world, estimator, estimates))


def _same_windows(plan: Plan, other: Plan) -> list[str]:
    """The pools in which the same transitions wait for the same time."""
    known = {(each.opens, each.nodes, each.causes) for each in other.windows}
    return [each.pool for each in plan.windows if (each.opens, each.nodes, each.causes) in known]


def _same_cuts(plan: Plan, other: Plan) -> list[str]:
    """The reservations that cut as much from the same quotas, for the same time."""
    known = {each.name: (each.start, each.end, each.cuts) for each in other.reservations}
    return [
        each.name for each in plan.reservations if known.get(each.name) == (each.start, each.end, each.cuts)
    ]


def _located(diagnostics: Iterable[Diagnostic]) -> list[str]:
    return [
        f"{each.message} ({each.file}:{each.line})" if each.file else each.message for each in diagnostics
    ]
