"""Warns of each command that `import` couldn't know, until somebody fills it in."""

from collections.abc import Sequence
from typing import Any

from reconciler.model.policy import PLACEHOLDER
from reconciler.repo.documents.entries import Entry
from reconciler.repo.reading.source_file import FieldPath
from reconciler.repo.resolve.inventory import Inventory


def check_placeholders(inventory: Inventory) -> None:
    def check(
        entry: Entry[Any], path: FieldPath, command: Sequence[str] | None, effect: str, original: str
    ) -> None:
        if command and command[0] == PLACEHOLDER:
            message = f"this is a placeholder, so {effect}"
            inventory.warn(entry, path, "placeholder", message, f"Fill it in from the original {original}.")

    for job in inventory.job_documents:
        if PLACEHOLDER in (command := job.spec.launch.command):
            effect = f"{job.name!r} is left running but never starts"
            check(job, ("command",), command, effect, "Job: copy the whole spec, or the job restarts")
    for policy in inventory.policies.values():
        for hook in ("setup", "reset", "verify") if policy.spec.hooks else ():
            effect = f"no further node can be set up with the policy {policy.name!r}"
            check(policy, ("hooks", hook), getattr(policy.spec.hooks, hook), effect, "GpuPolicy")
    for pool in inventory.pools.values():
        if maintenance := pool.spec.maintenance:
            effect = f"nodes that haven't had the maintenance {maintenance.id!r} are left as they are"
            check(pool, ("maintenance", "run"), maintenance.run, effect, "NodePool")
