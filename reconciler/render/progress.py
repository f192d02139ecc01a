"""What `apply` prints as it goes, and when it is done."""

from collections.abc import Iterator

from reconciler.model.events import Ended
from reconciler.model.names import counted, first_few
from reconciler.model.plan import Action, Cordon, Evict, Relabel, Reset, Start, Stop
from reconciler.model.progress import ApplyResult, NodeFailure, StepSummary
from reconciler.render.plan_summary import describe_start
from reconciler.render.plan_text import blocked, waiting
from reconciler.render.text import Style, clean, grouped, indented, section, styled
from reconciler.render.views import job_counts
from reconciler.reports.event_text import describe_ending

_MOST_LINES = 10


def progress_lines(progress: Action | Ended | NodeFailure) -> Iterator[str]:
    if isinstance(progress, NodeFailure):
        yield _line("failed", "red", f"{progress.node}: {progress.message}")
        yield from indented(progress.output)
    elif isinstance(progress, Ended) and progress.how == "succeeded" and progress.then == "finish":
        yield _line("succeeded", "green", progress.job)
    elif isinstance(progress, Ended):
        verb = "failed" if progress.how == "failed" else "ended"
        style: Style = "red" if progress.then == "finish" else "yellow"
        yield _line(verb, style, f"{progress.job}: {describe_ending(progress)}")
    elif isinstance(progress, Start):
        yield _line("start", "green", f"{progress.job} {describe_start(progress)}")
    elif isinstance(progress, Stop):
        claimant = f"{',' * (progress.reason == 'idle')} for {progress.claimant}" if progress.claimant else ""
        yield _line("stop", "red", f"{progress.job} ({progress.reason}{claimant})")
    else:
        yield _line(type(progress).__name__.lower(), "yellow", progress.node + _detail(progress))


def _detail(action: Action) -> str:
    if isinstance(action, Cordon):
        return f" ({action.cause})"
    if isinstance(action, Evict):
        return f" (the Pod {action.pod}, which isn't ours)"
    if isinstance(action, Reset):
        return f" ({action.old} to {action.new}{f', maintenance {action.maintenance}' if action.maintenance else ''})"
    if isinstance(action, Relabel) and action.pool != action.old_pool:
        return f" (joins {action.pool})" if action.pool else f" (leaves {action.old_pool})"
    return ""


def _line(verb: str, style: Style, text: str) -> str:
    return f"{styled(f'{verb:<9}', style)} {clean(text)}"


def wait_lines(tally: StepSummary) -> dict[object, str]:
    """The waits that belong in a log, each under a key that stays the same while it lasts."""
    alike = grouped(((each.reason, each.deadline), each.node) for each in tally.waits if each.deadline)
    waits: dict[object, str] = {
        (nodes[0], deadline): f"{first_few(nodes)}: {reason}" for (reason, deadline), nodes in alike.items()
    }
    if tally.paused:
        waits["paused"] = tally.paused
    return {key: _line("waiting", "dim", text) for key, text in waits.items()}


def tally_line(tally: StepSummary) -> str:
    jobs = f"{tally.running:,} running, {tally.stopping:,} stopping, {tally.pending:,} pending"
    wait = tally.paused or next((f"{each.node} {each.reason}" for each in tally.waits), "")
    return clean(f"{jobs}; {wait}") if wait else jobs


def result_text(result: ApplyResult) -> Iterator[str]:
    yield from section("Waiting", waiting(result.pending, _MOST_LINES))
    yield from section("Blocked", blocked(result.blocked, _MOST_LINES), "yellow")
    if result.failed_jobs:
        failed = first_few(result.failed_jobs, _MOST_LINES)
        yield from section("Failed jobs", [f"  {failed}; see `reconciler logs JOB`"], "red")
    later = sum(len(each.nodes) for each in result.windows)
    unfinished = f" {counted(held, 'node')} blocked." if (held := len(result.blocked) - later) else ""
    unfinished += f" {counted(later, 'node')} waiting for a window." * bool(later)
    yield from ("", styled(f"Applied. Jobs: {job_counts(result.jobs)}.{unfinished}", "bold"))
    if later:
        yield "A server goes on when the window opens. With no server, apply again inside the window."
