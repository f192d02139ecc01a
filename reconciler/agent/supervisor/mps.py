"""Talking to CUDA's MPS control daemon, which a supervisor needs as well as the agent."""

import os
import subprocess
from collections.abc import Iterable

CONTROL = "nvidia-cuda-mps-control"
PIPES = "CUDA_MPS_PIPE_DIRECTORY"


def ask(pipes: str, command: str) -> str | None:
    """None where the daemon doesn't answer."""
    try:
        done = subprocess.run(
            [CONTROL],
            input=f"{command}\n",
            env=os.environ | {PIPES: pipes},
            capture_output=True,
            text=True,
            timeout=30,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


def terminate_clients(pipes: str, pids: Iterable[int]) -> None:
    """Killing a client that is busy on the GPU can hang its neighbours, unless the server ends it first."""
    doomed = {str(pid) for pid in pids}
    for server in (ask(pipes, "get_server_list") or "").split():
        for client in doomed.intersection((ask(pipes, f"get_client_list {server}") or "").split()):
            ask(pipes, f"terminate_client {server} {client}")
