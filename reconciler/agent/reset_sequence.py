"""The reset: the steps that take a drained node from one GPU policy to another, on every back end.

A reset undoes each old policy, runs the maintenance command, sets up the new policy and verifies it. Its whole
state is a `ResetProgress`, which the caller stores after each `advance`, so whoever comes next resumes it. An
executor runs the hooks: an agent as processes (`agent.resets`), the Kubernetes back end as Pods. It names each
hook by the step and the try in that progress, so it finds one that has already started and never starts it twice.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from reconciler.model.hook_output import kept_output
from reconciler.model.node_reports import ResetStage, ResetStatus
from reconciler.model.policy import Hook, Policy
from reconciler.model.records import ResetOrder
from reconciler.model.value import Value

TRIES = 3  # of a hook that keeps vanishing


class ResetProgress(Value, frozen=True):
    """How far a reset has come."""

    status: ResetStatus
    step: int = 0  # stored, so an upgrade must not change which step an index means
    tries: int = 0


class HookResult(NamedTuple):
    failure: str = ""  # empty: it succeeded
    vanished: bool = False  # it left no exit status, and is tried again


class ResetStep(NamedTuple):
    """One hook, if there is one, followed by the GPU driver's part of that stage."""

    stage: ResetStage
    policy: Policy
    hook: Hook
    must_succeed: bool = True
    title: str = ""  # for messages, where the stage's name would mislead

    @property
    def timeout(self) -> float | None:
        return None if self.stage == "maintenance" else self.policy.hook_timeout

    def failed(self, how: str, detail: str = "", *, vanished: bool = False) -> HookResult:
        name = self.title or f"the {self.stage} {'command' if self.stage == 'maintenance' else 'hook'}"
        return HookResult(f"{name} {how}" + (f": {detail}" if detail else ""), vanished)

    def timed_out(self) -> HookResult:
        return self.failed(f"timed out after {self.policy.hook_timeout:g}s")


class ResetExecutor(Protocol):
    """Carries out steps on one node. Every call is safe to repeat."""

    def run_hook(self, step: ResetStep, progress: ResetProgress) -> HookResult | None:
        """Starts the hook unless it has started. None until it has ended; a step may have no hook."""

    def hook_output(self, progress: ResetProgress) -> str: ...

    def configure_gpus(self, step: ResetStep) -> str:
        """The driver's part of the step, which follows the hook. Returns why it failed, if it did."""


def steps_of(order: ResetOrder, default_reset_hook: Callable[[Policy], Hook]) -> list[ResetStep]:
    target = order.target
    steps = [
        ResetStep("reset", old.policy, old.policy.reset or default_reset_hook(old.policy), old.must_succeed)
        for old in order.undo
    ]
    if order.maintenance:
        steps.append(ResetStep("maintenance", target, order.maintenance.run))
    return [*steps, ResetStep("setup", target, target.setup), ResetStep("verify", target, target.verify)]


def begin(order: ResetOrder, steps: Sequence[ResetStep]) -> ResetProgress:
    return ResetProgress(ResetStatus(order.serial, "running", steps[0].stage))


def advance(progress: ResetProgress, steps: Sequence[ResetStep], executor: ResetExecutor) -> ResetProgress:
    """Moves on by at most one step or try. It never waits: while a hook runs, the progress stays as it is."""
    status, step = progress.status, steps[progress.step]
    if status.state != "running" or (result := executor.run_hook(step, progress)) is None:
        return progress
    if result.vanished and progress.tries + 1 < TRIES:
        return replace(progress, tries=progress.tries + 1)
    if result.failure and step.must_succeed:
        output = kept_output(executor.hook_output(progress))
        return ResetProgress(replace(status, state="failed", message=result.failure, output=output))
    if (failure := executor.configure_gpus(step)) and step.must_succeed:
        return ResetProgress(replace(status, state="failed", message=failure))
    if progress.step + 1 == len(steps):
        return ResetProgress(replace(status, state="done", stage="verify"))
    return ResetProgress(replace(status, stage=steps[progress.step + 1].stage), progress.step + 1)
