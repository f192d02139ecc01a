"""The agent's executor of health checks: each run is a supervised process, as a hook is."""

import time
from collections.abc import Sequence
from pathlib import Path

from reconciler.agent import disk
from reconciler.agent.check_schedule import CheckEnd, CheckSchedule, timed_out
from reconciler.agent.launcher import Launcher, RunSpec, inherited_environment
from reconciler.agent.resets import HOOK_GRACE_SECONDS
from reconciler.agent.runs import RUNNING, RunControl, SupervisedRun
from reconciler.agent.supervisor import logs
from reconciler.model.job_variables import hook_variables
from reconciler.model.policy import NO_POLICY, HealthCheck, Policy

CHECKS = "checks"


class ProcessCheckExecutor:
    """Runs one node's health checks. Each run has a folder with its check's name."""

    start_seconds = 0.0

    def __init__(self, node: str, folder: Path, launcher: Launcher) -> None:
        self.schedule = CheckSchedule()
        self.runs = {path.name: SupervisedRun(path) for path in disk.entries(folder / CHECKS)}
        self._node = node
        self._folder = folder
        self._launcher = launcher
        self._policy = NO_POLICY

    @property
    def is_busy(self) -> bool:
        return bool(self.runs or self.schedule.checks)

    @property
    def holds_up_reset(self) -> bool:
        return self.schedule.holds_up_reset(time.monotonic())

    def match(self, checks: Sequence[HealthCheck], policy: Policy) -> None:
        self._policy = policy
        self.schedule.match(checks, self, time.monotonic())

    def present(self) -> list[str]:
        return list(self.runs)

    def start(self, check: HealthCheck) -> CheckEnd | None:
        run = SupervisedRun(self._folder / CHECKS / check.name)
        env = inherited_environment() | hook_variables(self._node, self._policy) | {"PWD": str(self._folder)}
        try:
            run.folder.parent.mkdir(mode=0o700, exist_ok=True)
            disk.remove(run.folder)  # what a failed start has left
            run.set_control(RunControl(HOOK_GRACE_SECONDS, timeout=check.timeout))
            self._launcher.start(run, RunSpec(check.run, env, self._folder, run.folder, detaches_early=True))
        except OSError as error:
            return CheckEnd("couldn't start", str(error))
        self.runs[check.name] = run
        return None

    def end_of(self, check: HealthCheck) -> CheckEnd | None:
        run = self.runs[check.name]
        self._launcher.adopt_orphans(run)
        end = run.state()
        if end == RUNNING or (end is None and run.folder.exists()):
            return None
        output = logs.tail(run.folder, logs.CHUNK_BYTES) or (end.message if end else "")
        if end and end.timed_out:
            return timed_out(check, output)
        if end is None or end.state == "vanished" or end.is_unknown or end.interrupted:
            return CheckEnd("keeps vanishing", output, vanished=True)
        if end.state == "refused":
            return CheckEnd("couldn't start", output)
        return CheckEnd(f"exited {end.exit_code}", output) if end.exit_code else CheckEnd()

    def remove(self, name: str) -> bool:
        run = self.runs[name]
        run.stop()
        self._launcher.adopt_orphans(run)
        if run.is_running():
            return False
        if run.folder.exists():
            run.remove()
        del self.runs[name]
        return True
