"""`explain` for the terminal."""

from collections.abc import Iterator, Sequence

from reconciler.model import views as v
from reconciler.model.hardware import GIB
from reconciler.model.names import counted, first_few
from reconciler.model.quantities import rounded_duration
from reconciler.model.records import where
from reconciler.render.plan_text import past_use_note
from reconciler.render.text import clean, gpus, indented, number, section, styled, table
from reconciler.render.times import moment_in
from reconciler.render.views import job_note, node_state


def explanation_text(explanation: v.JobExplanation | v.NodeExplanation) -> Iterator[str]:
    return _job(explanation) if isinstance(explanation, v.JobExplanation) else _node(explanation)


def _job(explanation: v.JobExplanation) -> Iterator[str]:
    job, zone = explanation.job, explanation.time_zone
    verb = "has" if job.state in ("succeeded", "failed") else "is"
    if not explanation.applied:
        verb = "is not applied yet. It would be"
    place = f" on {where(job.placements)}" if job.placements else ""
    note = f": {job_note(job)}" if job_note(job) else ""
    yield styled(f"{job.job} {verb} {job.state}{place}", "bold") + clean(note)
    if explanation.held_back:
        yield styled(f"Edits to it are not applied, as {explanation.held_back}", "red")
    yield clean(f"It asks for {job.request}.")
    if job.started_at is not None and job.duration is not None:
        ran_for = rounded_duration(job.duration)
        yield f"Attempt {job.attempt} started at {moment_in(job.started_at, zone)}, and ran for {ran_for}."
    if explanation.waits_for:
        until = "" if explanation.waits_until is None else f", at {moment_in(explanation.waits_until, zone)}"
        yield clean(f"{explanation.waits_for}{until}.")
    if explanation.estimate:
        yield clean(f"Expected start: {explanation.estimate}.")
    if explanation.sizes:
        yield clean(f"{explanation.sizes}.")
    ruled_out = ((f"{each.nodes:,}", each.cause) for each in explanation.ruled_out)
    yield from section(f"Of {counted(explanation.nodes, 'node')}", table((), ruled_out, "  "))
    yield from section("Standing", map(_standing, explanation.standings))
    if ahead := explanation.ahead:
        yield from section(f"{counted(len(ahead), 'job')} ahead of it", [f"  {first_few(ahead, 8)}"])
    suggestions = (f"  - {clean(each)}" for each in explanation.suggestions)
    yield from section("What would let it run", suggestions, "green")
    yield from section("Recent runs", table((), (_run(each, zone) for each in explanation.runs), "  "))
    yield from _events(explanation.events, zone)


def _run(run: v.CronRun, zone: str) -> tuple[str, ...]:
    code = f" with exit code {run.exit_code}" if run.outcome == "failed" and run.exit_code else ""
    first = f"attempts {run.first_attempt} to" if run.first_attempt < run.attempt else "attempt"
    took = rounded_duration(max(run.ended_at - run.started_at, 0))
    return moment_in(run.started_at, zone), f"{first} {run.attempt}", took, f"{run.outcome}{code}"


def _standing(standing: v.Standing) -> str:
    over = standing.used - standing.quota
    limit = "" if standing.limit is None else f", limit {number(standing.limit)}"
    changes = [f"+{number(standing.promised)} promised"] * bool(standing.promised)
    changes += [f"-{number(standing.stopping)} stopping"] * bool(standing.stopping)
    then = f" ({', '.join(changes)}), and will be" if changes else ","
    line = (
        f"  {standing.name} uses {gpus(standing.in_use)} in {standing.group}{then}"
        f" {f'{number(over)} over' if over > 0 else 'within'} its quota of {number(standing.quota)}"
        f" (fair share {number(standing.fair_share)}{limit})"
    )
    if standing.past_use and standing.weight_factor < 1:
        return f"{line}; {past_use_note(standing.past_use, standing.weight_factor)}"
    return line


def _node(explanation: v.NodeExplanation) -> Iterator[str]:
    node = explanation.node
    pool = f"in the pool {node.pool}" if node.pool else "in no pool"
    headline = styled(f"{node.name} is {node_state(node)}", "bold")
    yield f"{headline}, {pool}, with the schedule {clean(node.schedule)}"
    if explanation.reason:
        yield clean(explanation.reason)
    yield from indented(explanation.hook_output)
    if explanation.held_for:
        yield f"Room is held on it for {first_few(explanation.held_for)}."
    yield from section("Health checks", (line for each in explanation.checks for line in _check(each)))
    cards = (
        (each.index, each.model, f"{round(each.memory / GIB)}Gi", _use(each)) for each in explanation.gpus
    )
    yield from section("GPUs", table((), cards, "  "))
    on_gpus = {use.job for gpu in explanation.gpus for use in gpu.jobs}
    yield from section("Jobs with no GPU", (f"  {job}" for job in node.jobs if job not in on_gpus))
    labels = (
        (f"{each.key}={each.value}", each.origin + "".join(f"; overrides {one}" for one in each.overrides))
        for each in explanation.labels
    )
    yield from section("Labels", table((), labels, "  "))
    yield from section("Taints", (f"  {clean(each)}" for each in node.taints))
    yield from _events(explanation.events, explanation.time_zone)


def _check(check: v.CheckView) -> Iterator[str]:
    state = "is unknown" if check.state == "unknown" else check.state
    yield clean(f"  {check.name} {state}: {check.detail}".removesuffix(": "))
    yield from indented(check.output)


def _use(gpu: v.GpuView) -> str:
    jobs = [f"{each.job} ({each.profile or f'{number(100 * each.share, 1)}%'})" for each in gpu.jobs]
    return ", ".join(filter(None, (*jobs, gpu.unusable))) or "free"


def _events(events: Sequence[v.EventView], zone: str) -> Iterator[str]:
    return section("Events", table((), ((moment_in(each.at, zone), each.message) for each in events), "  "))
