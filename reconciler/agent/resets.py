"""The agent's executor of the reset sequence: hooks are supervised processes, and progress is kept in a file."""

from pathlib import Path

from reconciler.agent import disk, reset_sequence
from reconciler.agent.devices import DeviceError, Devices
from reconciler.agent.launcher import Launcher, RunSpec, inherited_environment
from reconciler.agent.reset_sequence import TRIES, HookResult, ResetProgress, ResetStep
from reconciler.agent.runs import RUNNING, RunControl, SupervisedRun
from reconciler.agent.supervisor import files, logs
from reconciler.model.job_variables import hook_variables
from reconciler.model.node_reports import ResetStatus
from reconciler.model.records import ResetOrder

HOOKS = "hooks"
HOOK_GRACE_SECONDS = 5.0


class ProcessResetExecutor:
    """Runs one node's resets, and cancels a reset whose order is withdrawn."""

    def __init__(self, node: str, folder: Path, devices: Devices, launcher: Launcher) -> None:
        self._node = node
        self._folder = folder
        self._devices = devices
        self._launcher = launcher
        self._file = folder / "reset.json"
        self._progress = disk.load(self._file, ResetProgress)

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
        steps = reset_sequence.steps_of(order, self._devices.default_reset_hook)
        progress = self._progress or self._save(reset_sequence.begin(order, steps))
        while node_is_empty and (later := reset_sequence.advance(progress, steps, self)) != progress:
            progress = self._save(later)

    def run_hook(self, step: ResetStep, progress: ResetProgress) -> HookResult | None:
        run = self._run_of(progress)
        # The run is looked at first: the default hook, an uninstall script, removes itself as it runs.
        if run.claim() is None:
            if not step.hook:
                return HookResult()
            self._start(run, step)
            return None
        self._launcher.adopt_orphans(run)
        end = run.state()
        if end is None or end == RUNNING:
            return None
        if end.state == "vanished" and step.stage == "maintenance" and run.rebooted():
            return HookResult()  # a maintenance command may end by rebooting
        if end.timed_out:
            return step.timed_out()._replace(vanished=end.state == "vanished")
        if end.state == "vanished" or end.is_unknown:  # unlike a job, a hook may run twice
            return step.failed(f"vanished {TRIES} times", end.message, vanished=True)
        if end.state == "refused":
            return step.failed("couldn't start", end.message)
        if end.interrupted:
            return step.failed("was stopped")
        return step.failed(f"exited {end.exit_code}", end.message) if end.exit_code else HookResult()

    def hook_output(self, progress: ResetProgress) -> str:
        return logs.tail(self._run_of(progress).folder, logs.CHUNK_BYTES)

    def configure_gpus(self, step: ResetStep) -> str:
        devices = self._devices
        actions = {"reset": devices.tear_down, "setup": devices.set_up, "verify": devices.check}
        try:
            if step.stage in actions:
                actions[step.stage](step.policy)
        except DeviceError as error:
            return str(error)
        return ""

    def _run_of(self, progress: ResetProgress) -> SupervisedRun:
        name = f"{progress.status.serial}.{progress.step}.{progress.tries}"
        return SupervisedRun(self._folder / HOOKS / name)

    def _start(self, run: SupervisedRun, step: ResetStep) -> None:
        self._devices.close_driver()
        run.set_control(RunControl(HOOK_GRACE_SECONDS, timeout=step.timeout))
        env = inherited_environment() | hook_variables(self._node, step.policy) | {"PWD": str(self._folder)}
        self._launcher.start(run, RunSpec(step.hook, env, self._folder, run.folder))

    def _clear_hooks(self) -> bool:
        """Stops the hooks of an order that was withdrawn, and says whether they are gone."""
        runs = [SupervisedRun(path) for path in disk.entries(self._folder / HOOKS)]
        for run in runs:
            run.stop()
            self._launcher.adopt_orphans(run)
        if any(run.is_running() for run in runs):
            return False
        for run in runs:
            run.remove()
        return True

    def _save(self, progress: ResetProgress) -> ResetProgress:
        files.replace(self._file, disk.encode(progress), durable=not self._devices.hardware.simulated)
        self._progress = progress
        return progress
