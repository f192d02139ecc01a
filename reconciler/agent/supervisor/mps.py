"""Talking to CUDA's MPS control daemon, which a supervisor needs as well as the agent."""

import os
from collections.abc import Iterable
from subprocess import DEVNULL, SubprocessError, check_output

CONTROL = "nvidia-cuda-mps-control"
PIPES = "CUDA_MPS_PIPE_DIRECTORY"


def ask(pipes: str, command: str) -> str | None:
    """None where the daemon doesn't answer."""
    line, env = f"{command}\n", os.environ | {PIPES: pipes}
    try:
        return check_output([CONTROL], input=line, env=env, stderr=DEVNULL, text=True, timeout=30)
    except (OSError, SubprocessError):
        return None


def terminate_clients(pipes: str, pids: Iterable[int]) -> None:
    """Killing a client that is busy on the GPU can hang its neighbours, unless the server ends it first."""
    doomed = {str(pid) for pid in pids}
    for server in (ask(pipes, "get_server_list") or "").split():
        for client in doomed.intersection((ask(pipes, f"get_client_list {server}") or "").split()):
            ask(pipes, f"terminate_client {server} {client}")
