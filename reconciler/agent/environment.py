"""The variables that replicas and hooks are given."""

import re
from collections.abc import Mapping

from reconciler.agent.launcher import inherited_environment
from reconciler.model.policy import Policy
from reconciler.wire.assignment import Start


def for_replica(
    node: str, start: Start, rank: int, master_port: int, ports: Mapping[str, int]
) -> dict[str, str]:
    """Later wins: the user's own, our defaults, the job's `env`, and what the job must be able to trust."""
    gang = {
        "NODE_RANK": str(rank),
        "NNODES": str(start.replicas),
        "MASTER_ADDR": start.master.address,
        "MASTER_PORT": str(master_port),
    }
    # torchrun takes the default of each flag from PET_<FLAG>, and reads none of the plain names.
    torchrun = {f"PET_{name}": value for name, value in gang.items()}
    torchrun["PET_NPROC_PER_NODE"] = str(len(start.gpus) or 1)
    return {
        "PYTHONUNBUFFERED": "1",
        **inherited_environment(),
        **torchrun,
        **start.launch.env,
        **gang,
        **{f"PORT_{re.sub(r'[^A-Z0-9]', '_', name.upper())}": str(port) for name, port in ports.items()},
        "RECONCILER_JOB": start.job,
        "RECONCILER_NODE": node,
        "RECONCILER_ATTEMPT": str(start.attempt),
    }


def for_hook(node: str, policy: Policy) -> dict[str, str]:
    return inherited_environment() | {
        "RECONCILER_NODE": node,
        "RECONCILER_POLICY": policy.name,
        "RECONCILER_SCHEDULE": policy.schedule,
        "RECONCILER_COMPUTE_POLICY": "" if policy.compute_policy is None else str(policy.compute_policy),
    }
