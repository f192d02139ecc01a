"""`apply`, `down`, `cordon` and `uncordon`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from reconciler.cli.common.options import HERE, Folder, FolderOption, Full, Output, Revision, argument, flag
from reconciler.cli.common.output import CommandFailed, show, show_json, show_outcome
from reconciler.cli.common.target_flags import TargetFlags, ignores_login
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import counted, first_few

if TYPE_CHECKING:
    from reconciler.model.approval import Approval

Yes = Annotated[bool, flag("--yes -y", "Don't ask.")]
Node = Annotated[str, argument("NODE", "As `reconciler nodes` lists it.")]


def apply(
    folder: Folder = HERE,
    yes: Yes = False,
    wait: Annotated[
        bool, flag("--wait", "Go on until no job runs or can start, and exit with 1 if one failed.")
    ] = False,
    saved: Annotated[
        Path | None,
        flag(
            "--plan FILE", "Don't ask, but stop, cordon and evict no more than this plan from `plan --out`."
        ),
    ] = None,
    revision: Revision = None,
    allow_mass_removal: Annotated[
        bool,
        flag(
            "--allow-mass-removal",
            "Even if it stops, evicts or reruns many jobs or Pods, or releases most nodes.",
        ),
    ] = False,
    allow_rollback: Annotated[
        bool, flag("--allow-rollback", "Even if the commit is an ancestor of the applied one.")
    ] = False,
    full: Full = False,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Show the plan, ask, and do it. Jobs keep running after it ends."""
    import msgspec

    from reconciler.cli.applying.apply_progress import follow
    from reconciler.control.applying.apply import begin_apply
    from reconciler.control.applying.guards import GuardOverrides
    from reconciler.control.applying.saved_plans import read_saved_plan
    from reconciler.render.plan_text import plan_text
    from reconciler.render.progress import result_text

    as_json = output == "json"
    saved_plan = read_saved_plan(saved) if saved else None
    overrides = GuardOverrides(allow_mass_removal, allow_rollback)
    with begin_apply(target.service(folder, loads_repo=True), folder, revision, overrides) as session:
        review = session.review()
        approval = saved_plan.approval_for(review) if saved_plan else None
        show(plan_text(review, full=full), error=as_json)
        show([""] * bool(review.plan.actions), error=as_json)
        session.check(review)
        if approval is None and not yes:
            if review.plan.actions or not session.is_accepted or not sys.stdin.isatty():
                confirm("Apply this plan?", "apply")
            approval = review.plan.disruption()
        elif approval and not approval.covers(review.plan.disruption()) and not session.is_accepted:
            approval = _ask_for_more(approval, review.plan.disruption())
        done, result = follow(session.run(approval, wait=wait), review.plan, on_stderr=as_json)
        while approval and result.needs_approval:
            review = session.review()
            show(["", *plan_text(review, full=full), ""], error=as_json)
            approval = _ask_for_more(approval, review.plan.disruption())
            more, result = follow(session.run(approval, wait=wait), review.plan, on_stderr=as_json)
            done += more
    show(result_text(result), error=as_json)
    if as_json:
        show_json({"actions": done} | msgspec.to_builtins(result))
    if result.failed_nodes:
        failed = first_few([each.node for each in result.failed_nodes])
        hint = "Fix the hook or revert the change, and apply again."
        show([f"error: a transition failed, and left {failed} cordoned", hint], error=True)
    if result.failed_nodes or (wait and result.failed_jobs):
        raise CommandFailed


@ignores_login
def down(folder: Folder = HERE, yes: Yes = False, output: Output = "text", *, target: TargetFlags) -> None:
    """On the local back end, stop every job and forget the state, with the logs and working folders."""
    from reconciler.control.applying.teardown import begin_teardown

    with begin_teardown(target.local_location(folder, "down")) as teardown:
        message = "There is no state to forget."
        if teardown:
            jobs = "every job" if teardown.running is None else counted(len(teardown.running), "job")
            place = teardown.backend.target.location
            if not yes:
                confirm(f"Stop {jobs}, and delete the state, logs and working folders in {place}?", "down")
            teardown.backend.forget()
            message = f"Stopped {jobs}, and forgot the state in {place}."
    result = {"stopped": teardown.running if teardown else [], "forgotten": teardown is not None}
    show_outcome(result, output, message)


def cordon(node: Node, folder: FolderOption = HERE, output: Output = "text", *, target: TargetFlags) -> None:
    """Give a node no new jobs, at once and without a pull request. Those that it runs go on."""
    target.service(folder).set_cordon(node, cordoned=True)
    show_outcome({"node": node, "cordoned": True}, output, f"{node} is cordoned.")


def uncordon(
    node: Node, folder: FolderOption = HERE, output: Output = "text", *, target: TargetFlags
) -> None:
    """Lift a `cordon`. A transition, or the node's `state` in the repo, may still keep it out of service."""
    target.service(folder).set_cordon(node, cordoned=False)
    show_outcome({"node": node, "cordoned": False}, output, f"Your cordon of {node} is lifted.")


def _ask_for_more(approved: "Approval", needed: "Approval") -> "Approval":
    more = approved.lacks(needed)
    if more and not sys.stdin.isatty():
        raise ReconcilerError(
            f"the cluster has changed, and more is needed than was approved: {first_few(more, 6)}",
            "Make a new plan, and apply that.",
        )
    if more:
        confirm(f"More is needed than was approved: {first_few(more, 6)}. Go on?", "apply")
    return approved.extended(needed)


def confirm(question: str, command: str) -> None:
    if not sys.stdin.isatty():
        raise ReconcilerError(
            f"`{command}` asks first, and there is no terminal to ask on", "Pass --yes to go ahead."
        )
    sys.stderr.write(f"{question} [y/N] ")
    sys.stderr.flush()
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ReconcilerError("not approved, so nothing more was done")
