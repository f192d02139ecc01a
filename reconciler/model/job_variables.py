"""The variables that replicas and hooks are given on every back end."""

import re
from collections.abc import Mapping

from reconciler.model.policy import Policy

GANG = ("NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT")


def port_variable(name: str) -> str:
    return f"PORT_{re.sub('[^A-Z0-9]', '_', name.upper())}"


def trusted_variables(
    *,
    job: str,
    node: str,
    attempt: int,
    rank: int,
    replicas: int,
    master: tuple[str, int],
    ports: Mapping[str, int],
) -> dict[str, str]:
    """Those that a job's `env` can't override. `master` is the address and port of rank 0."""
    return {
        **dict(zip(GANG, map(str, (rank, replicas, *master)), strict=True)),
        **{port_variable(name): str(port) for name, port in ports.items()},
        "RECONCILER_JOB": job,
        "RECONCILER_NODE": node,
        "RECONCILER_ATTEMPT": str(attempt),
    }


def torchrun_defaults(trusted: Mapping[str, str], gpus: int) -> dict[str, str]:
    """torchrun takes the default of each flag from PET_<FLAG>, and reads none of the plain names."""
    return {f"PET_{name}": trusted[name] for name in GANG} | {"PET_NPROC_PER_NODE": str(gpus or 1)}


def hook_variables(node: str, policy: Policy) -> dict[str, str]:
    return {
        "RECONCILER_NODE": node,
        "RECONCILER_POLICY": policy.name,
        "RECONCILER_SCHEDULE": policy.schedule,
        "RECONCILER_COMPUTE_POLICY": "" if policy.compute_policy is None else str(policy.compute_policy),
    }
