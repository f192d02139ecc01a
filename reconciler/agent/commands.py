"""Turns the order to start a replica into what its supervisor is told, or refuses it with the cause."""

import os
from pathlib import Path

from reconciler.agent import containers, disk, environment
from reconciler.agent.devices import Devices
from reconciler.agent.launcher import Command
from reconciler.agent.ports import Ports
from reconciler.agent.runs import Refusal
from reconciler.agent.settings import AgentSettings
from reconciler.agent.supervisor.mps import PIPES
from reconciler.agent.users import User, user_for
from reconciler.model.jobs import project_of
from reconciler.model.policy import Policy
from reconciler.wire.assignment import Start


class Commands:
    def __init__(
        self,
        node: str,
        folder: Path,
        work: Path,
        devices: Devices,
        ports: Ports,
        settings: AgentSettings | None,
    ) -> None:
        self._node = node
        self._folder = folder
        self._work = work.resolve()
        self._devices = devices
        self._ports = ports
        self._settings = settings

    def for_replica(self, start: Start, rank: int, policy: Policy, logs: Path) -> Command:
        launch, settings = start.launch, self._settings
        _check_secrets(start, None if settings else self._work.parent)
        user = user_for(start.run_as, settings)
        gpu_env = self._devices.environment(policy, start)
        runtime = containers.find_runtime(settings, gpu_env) if launch.image else None
        mounts = containers.checked_mounts(launch.mounts, settings, (self._folder, self._work))
        # A root agent always goes through the change of user: the folder may have been another's.
        changes_user = settings is not None and os.geteuid() == 0
        own = self._own_folder(start)
        workdir = own if runtime else own / self._expanded(launch.workdir, user)
        if changes_user or workdir.is_relative_to(own):
            self._make(own, changes_user)
        master_port = start.master.port or self._ports.pick()
        ports = {name: self._ports.pick() for name in launch.ports}
        inherited = environment.inherited_by_job(settings, user, own)
        env = environment.for_replica(self._node, start, rank, master_port, ports, inherited)
        pipes = gpu_env.get(PIPES, "")
        command = Command(
            arguments=launch.command,
            env=env | gpu_env | {"PWD": str(workdir)},
            workdir=workdir,
            logs=logs,
            master_port=master_port if rank == 0 else 0,
            ports=ports,
            mps_pipes=pipes,
            secret_names=tuple(launch.secrets),
        )
        if changes_user:
            reveal = [str(own), *([pipes] if pipes else [])]
            command = command._replace(user=user._asdict() | {"folder": str(own), "reveal": reveal})
        if source := launch.source:
            lock = str(own.with_name(f".{own.name}.lock"))
            command = command._replace(
                source={"repo": source.repo, "ref": start.commit or source.ref, "lock": lock}
            )
        if runtime:
            inside = environment.for_replica(self._node, start, rank, master_port, ports, {})
            try:
                spec = containers.container_spec(
                    runtime, start, user, self._devices.hardware, own, mounts, inside, gpu_env
                )
            except Refusal:
                self._ports.release([*ports.values(), *([] if start.master.port else [master_port])])
                raise
            command = command._replace(runtime=str(runtime), container=spec)
        return command

    def _own_folder(self, start: Start) -> Path:
        project, _, name = start.job.partition("/")
        return self._work / disk.safe_name(project) / f"{disk.safe_name(name)}.{start.job_serial}"

    def _make(self, own: Path, changes_user: bool) -> None:
        """The folders above it stay the agent's, so that no job can put a link in its place."""
        own.mkdir(mode=0o700 if self._settings else 0o777, parents=True, exist_ok=True)
        for above in own.parents[:2] if changes_user else ():
            above.chmod(0o711)

    def _expanded(self, workdir: str, user: User) -> Path:
        first, _, rest = workdir.partition("/")
        if first == "~" and self._settings:
            return Path(user.home, rest.lstrip("/"))
        return Path(os.path.expanduser(workdir))  # noqa: PTH111  # Path's raises for an unknown user


def _check_secrets(start: Start, local_state_dir: Path | None) -> None:
    project = project_of(start.job)
    unset = {name for variable, name in start.launch.secrets.items() if variable not in start.secrets}
    if missing := [f"{project}/{name}" for name in sorted(unset)]:
        where = (
            f"--state-dir {local_state_dir}" if local_state_dir else "the server's --state-dir or --server"
        )
        raise Refusal(
            f"there is no secret {' or '.join(missing)}; run `reconciler secret set {missing[0]}` with {where}"
        )
