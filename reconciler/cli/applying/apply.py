"""`apply`, `down`, `cordon` and `uncordon`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from reconciler.cli.common.options import (
    HERE,
    Folder,
    FolderOption,
    Format,
    Full,
    Output,
    Revision,
    Yes,
    flag,
)
from reconciler.cli.common.output import CommandFailed, show, show_json, show_result
from reconciler.cli.common.target_flags import TargetFlags


def apply(
    folder: Folder = HERE,
    yes: Yes = False,
    wait: Annotated[
        bool,
        typer.Option("--wait", help="Go on until no job runs or can start, and exit with 1 if one failed."),
    ] = False,
    saved: Annotated[
        Path | None,
        flag("--plan", "FILE", "Don't ask, but stop and cordon no more than this plan from `plan --out`."),
    ] = None,
    revision: Revision = None,
    allow_mass_removal: Annotated[
        bool, typer.Option("--allow-mass-removal", help="Even if it stops most jobs or releases most nodes.")
    ] = False,
    allow_rollback: Annotated[
        bool, typer.Option("--allow-rollback", help="Even if the commit is an ancestor of the applied one.")
    ] = False,
    full: Full = False,
    output: Output = "text",
    *,
    target: TargetFlags,
) -> None:
    """Show the plan, ask, and do it. Jobs keep running after it ends."""
    import msgspec

    from reconciler.cli.applying.apply_progress import follow
    from reconciler.cli.common.prompts import ask_for_more, confirm
    from reconciler.control.applying.apply import begin_apply
    from reconciler.control.applying.guards import GuardOverrides
    from reconciler.control.applying.saved_plans import read_saved_plan
    from reconciler.model.names import first_few
    from reconciler.render.plan_text import plan_text
    from reconciler.render.progress import result_text

    as_json = output == "json"
    saved_plan = read_saved_plan(saved) if saved else None
    overrides = GuardOverrides(allow_mass_removal, allow_rollback)
    with begin_apply(target.service(folder), folder, revision, overrides) as session:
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
            approval = ask_for_more(approval, review.plan.disruption())
        done, result = follow(session.run(approval, wait=wait), len(review.plan.actions), on_stderr=as_json)
        while approval and result.needs_approval:
            review = session.review()
            show(["", *plan_text(review, full=full), ""], error=as_json)
            approval = ask_for_more(approval, review.plan.disruption())
            more, result = follow(
                session.run(approval, wait=wait), len(review.plan.actions), on_stderr=as_json
            )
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


def down(folder: Folder = HERE, yes: Yes = False, output: Output = "text", *, target: TargetFlags) -> None:
    """On the local back end, stop every job and forget the state, with the logs and working folders."""
    from reconciler.cli.common.prompts import confirm
    from reconciler.control.applying.teardown import begin_teardown
    from reconciler.model.names import counted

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
    show_result(result, output, lambda _: [message])


Node = Annotated[str, typer.Argument(metavar="NODE", help="As `reconciler nodes` lists it.")]


def cordon(node: Node, folder: FolderOption = HERE, output: Output = "text", *, target: TargetFlags) -> None:
    """Give a node no new jobs, at once and without a pull request. Those that it runs go on."""
    target.service(folder).set_cordon(node, cordoned=True)
    _show_cordon(node, output, cordoned=True)


def uncordon(
    node: Node, folder: FolderOption = HERE, output: Output = "text", *, target: TargetFlags
) -> None:
    """Lift a `cordon`. A transition, or the node's `state` in the repo, may still keep it out of service."""
    target.service(folder).set_cordon(node, cordoned=False)
    _show_cordon(node, output, cordoned=False)


def _show_cordon(node: str, output: Format, *, cordoned: bool) -> None:
    message = f"{node} is cordoned." if cordoned else f"Your cordon of {node} is lifted."
    show_result({"node": node, "cordoned": cordoned}, output, lambda _: [message])
