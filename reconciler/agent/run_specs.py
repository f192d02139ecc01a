"""Turns the order to start a replica into a `RunSpec`: its user, folder, ports, variables and container."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from reconciler.agent import containers, disk, gpu_access, users
from reconciler.agent.cgroups import NodeCgroups
from reconciler.agent.devices import Devices
from reconciler.agent.launcher import PortAllocator, RunSpec, inherited_environment
from reconciler.agent.runs import StartRefused
from reconciler.agent.settings import AgentSettings
from reconciler.agent.supervisor.mps import PIPES
from reconciler.agent.users import User
from reconciler.model import commands
from reconciler.model.job_variables import torchrun_defaults, trusted_variables
from reconciler.model.jobs import project_of
from reconciler.model.policy import Policy
from reconciler.wire.assignment import StartSpec

_HARMLESS = ("PATH", "LD_LIBRARY_PATH", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "CUDA_HOME")


@dataclass
class RunSpecBuilder:
    """Builds the specs of one node's replicas. Raises `StartRefused` for one that the node can't or may not run."""

    _node: str
    _folder: Path
    _work: Path  # with links resolved
    _devices: Devices
    _ports: PortAllocator
    _cgroups: NodeCgroups
    _settings: AgentSettings | None

    def for_replica(self, start: StartSpec, rank: int, policy: Policy, logs: Path) -> RunSpec:
        launch, settings = start.launch, self._settings
        if cause := disk.why_nearly_full(self._folder, self._work):  # since the node's last report
            raise StartRefused(cause)
        _check_secrets(start, None if settings else self._work.parent)
        user = users.user_for(project_of(start.job), start.run_as, settings, is_shared=start.shares_user)
        gpu_env = self._devices.environment(policy, start)
        runtime = containers.find_runtime(settings, gpu_env) if launch.image else None
        mounts = containers.checked_mounts(launch.mounts, settings, (self._folder, self._work))
        cards = self._devices.cards()
        cgroup = self._cgroups.for_replica(
            start.request, gpu_access.own_minors(cards, start.gpus), bool(runtime)
        )
        gpu_env = gpu_access.numbered(
            gpu_env, cards, bool(runtime or (cgroup and "gpus" in cgroup["parents"]))
        )
        changes_user = users.changes_user(settings)
        own = disk.working_folder(self._work, start.job, start.job_serial)
        workdir = own if runtime else own / self._expanded(launch.workdir, user)
        if changes_user or workdir.is_relative_to(own) or commands.has_interpreter(launch.command):
            self._make(own, changes_user)
        master_port = start.master.port or self._ports.pick()
        ports = {name: self._ports.pick() for name in launch.ports}
        trusted = trusted_variables(
            job=start.job,
            node=self._node,
            attempt=start.attempt,
            rank=rank,
            replicas=start.replicas,
            master=(start.master.address, master_port),
            ports=ports,
        )
        # In each union of variables the later one wins.
        defaults = {"PYTHONUNBUFFERED": "1"}
        torchrun = torchrun_defaults(trusted, len(start.gpus))
        inherited = defaults | _inherited(settings, user, own) | torchrun
        extended = {
            name: each.of(inherited.get(name, "")) for name, each in commands.extensions(launch.env).items()
        }
        jobs_env = torchrun | launch.env | start.secrets | trusted
        env = inherited | launch.env | extended | start.secrets | trusted | gpu_env
        command = commands.filled_in(launch, {name: env[name] for name in defaults | jobs_env | gpu_env})
        pipes = gpu_env.get(PIPES, "")
        reveal, container = [str(own), *([pipes] if pipes else [])], None
        if runtime:
            try:
                container = containers.container_spec(
                    runtime,
                    start,
                    rank,
                    user,
                    self._devices.hardware,
                    own,
                    mounts,
                    defaults | jobs_env,
                    gpu_env,
                )
            except StartRefused:
                self._ports.reserved -= {*ports.values(), *([] if start.master.port else [master_port])}
                raise
        source, lock = launch.source, str(disk.lock_of(own))
        folders = {
            "folder": str(own),
            "reveal": reveal,
            "project": str(own.parent) if user.is_confined else "",
        }
        return RunSpec(
            # A user who can't reach its folder by its whole path starts inside it.
            command=commands.with_interpreter(command, start.job, rank, (str(own), ".")),
            env=env | {"PWD": str(workdir)},
            workdir=workdir,
            logs=logs,
            master_port=master_port if rank == 0 else 0,
            ports=ports,
            mps_pipes=pipes,
            secret_names=tuple(launch.secrets),
            user=user._asdict() | folders if changes_user else None,
            source={"repo": source.repo, "ref": start.commit or source.ref, "lock": lock} if source else None,
            runtime=str(runtime or ""),
            container=container,
            cgroup=cgroup,
        )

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


def _check_secrets(start: StartSpec, local_state_dir: Path | None) -> None:
    project = project_of(start.job)
    unset = {name for variable, name in start.launch.secrets.items() if variable not in start.secrets}
    if missing := [f"{project}/{name}" for name in sorted(unset)]:
        where = (
            f"--state-dir {local_state_dir}" if local_state_dir else "the server's --state-dir or --server"
        )
        raise StartRefused(
            f"there is no secret {' or '.join(missing)}; run `reconciler secret set {missing[0]}` with {where}"
        )


def _inherited(settings: AgentSettings | None, user: User, own_folder: Path) -> dict[str, str]:
    """An agent's environment may hold credentials, so its jobs get only what is listed."""
    if settings is None:
        return inherited_environment()
    home = str(own_folder)
    with suppress(OSError):
        if user.home and Path(user.home).stat().st_uid == user.uid:
            home = user.home
    passed = inherited_environment(only=(*_HARMLESS, *settings.pass_env))
    return {"PATH": os.defpath, "HOME": home, "USER": user.name, "LOGNAME": user.name} | passed
