"""What the owner of a machine allows jobs to do there. None of it comes from the repo or the server."""

from typing import Literal

from reconciler.model.value import Value

OWN_FOLDER = "/job"  # where a container finds its job's folder

ContainerRuntime = Literal["auto", "podman", "docker", "none"]


class AgentSettings(Value, frozen=True):
    allow_root: bool = False  # whether `runAs: root` is obeyed
    default_user: str = "nobody"  # of jobs with no `runAs`, where the agent is root
    container_runtime: ContainerRuntime = "auto"  # auto: Podman, else Docker
    allowed_mounts: tuple[str, ...] = ()  # absolute host paths; a job may mount them and what is below them
    pass_env: tuple[str, ...] = ()  # more variables of the agent's own that jobs inherit
