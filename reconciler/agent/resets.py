"""A drained node's way from one policy to another, step by step, with its place kept on disk."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from reconciler.agent import disk, environment
from reconciler.agent.devices import DeviceError, Devices
from reconciler.agent.launcher import Command, Launcher
from reconciler.agent.runs import RUNNING, Control, Run, State
from reconciler.agent.supervisor import files, logs
from reconciler.model.policy import Hook, Policy
from reconciler.model.records import ResetOrder
from reconciler.model.reports import ResetStage, ResetStatus
from reconciler.model.value import Value

HOOKS = "hooks"
_HOOK_GRACE_SECONDS = 5.0
_TRIES = 3  # of a hook that keeps vanishing
_OUTPUT_BYTES = 4000


class _Step(NamedTuple):
    """A hook, then the driver's part."""

    stage: ResetStage
    policy: Policy
    hook: Hook
    drive: Callable[[Policy], None] | None
    must_succeed: bool = True


class _Progress(Value, frozen=True):
    status: ResetStatus
    step: int = 0
    tries: int = 0


class _Failure(Exception):
    def __init__(self, message: str, output: str = "") -> None:
        self.message = message
        self.output = output


class Resets:
    def __init__(self, node: str, folder: Path, devices: Devices, launcher: Launcher) -> None:
        self._node = node
        self._folder = folder
        self._devices = devices
        self._launcher = launcher
        self._file = folder / "reset.json"
        self._progress = disk.load(self._file, _Progress)

    @property
    def status(self) -> ResetStatus | None:
        return self._progress.status if self._progress else None

    def match(self, order: ResetOrder | None, node_is_empty: bool) -> None:
        """Goes as far as it can without waiting."""
        if self._progress and (order is None or order.serial != self._progress.status.serial):
            if not self._clear_hooks():
                return
            self._file.unlink(missing_ok=True)
            self._progress = None
        if order is None:
            return
        steps = self._steps(order)
        progress = self._progress or self._save(
            _Progress(ResetStatus(order.serial, "running", steps[0].stage))
        )
        while node_is_empty and progress.status.state == "running":
            later = self._advance(progress, steps)
            if later is None:
                return
            progress = self._save(later)

    def _steps(self, order: ResetOrder) -> list[_Step]:
        devices, target = self._devices, order.target
        steps = [
            _Step(
                "reset",
                undo.policy,
                undo.policy.reset or devices.usual_reset_hook(undo.policy),
                devices.tear_down,
                undo.must_succeed,
            )
            for undo in order.undo
        ]
        if order.maintenance:
            steps.append(_Step("maintenance", target, order.maintenance.run, None))
        return [
            *steps,
            _Step("setup", target, target.setup, devices.set_up),
            _Step("verify", target, target.verify, devices.check),
        ]

    def _advance(self, progress: _Progress, steps: list[_Step]) -> _Progress | None:
        """None while a hook runs."""
        step, status = steps[progress.step], progress.status
        run = Run(self._folder / HOOKS / f"{status.serial}.{progress.step}.{progress.tries}")
        try:
            # A claim with no hook to match: the usual uninstall script has removed itself.
            if step.hook or run.claim():
                end = self._run_hook(run, step)
                if end is None:
                    return None
                restarted = step.stage == "maintenance" and end.state == "vanished" and run.rebooted()
                if end.state == "vanished" and not restarted and progress.tries + 1 < _TRIES:
                    return replace(progress, tries=progress.tries + 1)
                if not restarted and (cause := _cause(end, step)) and step.must_succeed:
                    raise _Failure(cause, logs.tail(run.folder, _OUTPUT_BYTES))
            self._drive(step)
        except _Failure as failure:
            return _Progress(replace(status, state="failed", message=failure.message, output=failure.output))
        if progress.step + 1 == len(steps):
            return _Progress(replace(status, state="done"))
        return _Progress(replace(status, stage=steps[progress.step + 1].stage), progress.step + 1)

    def _run_hook(self, run: Run, step: _Step) -> State | None:
        if run.claim() is None:
            self._devices.let_go()
            deadline = None if step.stage == "maintenance" else time.time() + step.policy.hook_timeout
            run.tell(Control(_HOOK_GRACE_SECONDS, deadline))
            env = environment.for_hook(self._node, step.policy) | {"PWD": str(self._folder)}
            self._launcher.start(run, Command(step.hook, env, self._folder, run.folder))
            return None
        self._launcher.look_after(run)
        state = run.state()
        return None if state == RUNNING else state

    def _drive(self, step: _Step) -> None:
        try:
            if step.drive:
                step.drive(step.policy)
        except DeviceError as error:
            if step.must_succeed:
                raise _Failure(str(error)) from error

    def _clear_hooks(self) -> bool:
        """Stops the hooks of an order that was withdrawn, and says whether they are gone."""
        runs = [Run(path) for path in disk.entries(self._folder / HOOKS)]
        for run in runs:
            run.stop()
            self._launcher.look_after(run)
        if any(run.is_running() for run in runs):
            return False
        for run in runs:
            run.remove()
        return True

    def _save(self, progress: _Progress) -> _Progress:
        files.replace(self._file, disk.encode(progress), durable=not self._devices.hardware.simulated)
        self._progress = progress
        return progress


def _cause(end: State, step: _Step) -> str:
    """Empty where the hook succeeded."""
    name = "the maintenance command" if step.stage == "maintenance" else f"the {step.stage} hook"
    if end.timed_out:
        return f"{name} timed out after {step.policy.hook_timeout:g}s"
    if end.state == "vanished":
        return f"{name} vanished {_TRIES} times: {end.message}"
    if end.state == "refused":
        return f"{name} couldn't start: {end.message}"
    if end.interrupted:
        return f"{name} was stopped"
    if end.exit_code:
        return f"{name} exited {end.exit_code}" + (f": {end.message}" if end.message else "")
    return ""
