"""Checks a change to the repo: what is wrong with going from one valid desired state to another."""

from collections import defaultdict
from collections.abc import Iterator

from reconciler.model.desired import DesiredState, Pool
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.membership import is_glob
from reconciler.model.names import first_few
from reconciler.repo.checks.feasibility import Feasibility
from reconciler.repo.checks.jobs import agent_keys, infeasible_warning
from reconciler.repo.checks.known_nodes import known_nodes, node_names
from reconciler.repo.load import LoadedRepo, in_order
from reconciler.repo.resolve.inventory import Inventory


def check_change(base: DesiredState, new: LoadedRepo) -> list[Diagnostic]:
    """Empty where the new repo doesn't load: its own diagnostics come first."""
    desired, inventory = new.desired, new.inventory
    if desired is None or desired.content_hash == base.content_hash:
        return []
    checks = _renamed, _changed_mig_pools, _moved_out_of_mig, _stranded
    return list(in_order(found for check in checks for found in check(base, desired, inventory)))


def _renamed(base: DesiredState, new: DesiredState, inventory: Inventory) -> Iterator[Diagnostic]:
    old, name = base.cluster.name, new.cluster.name
    if old != name:
        message = f"the Cluster is renamed from {old!r} to {name!r}, but stored state belongs to its name"
        hint = f"Keep the name {old!r}. Another cluster needs a folder and a state of its own."
        document = inventory.clusters[name].document
        yield document.error(("metadata", "name"), "cluster-renamed", message, hint)


def _changed_mig_pools(base: DesiredState, new: DesiredState, inventory: Inventory) -> Iterator[Diagnostic]:
    for name, pool in new.pools.items():
        old = base.pools.get(name)
        if old is None or _is_mig(old) == _is_mig(pool):
            continue
        message = (
            f"the pool {name!r} changes from {old.policy.schedule} to {pool.policy.schedule},"
            " but a pool never changes to or from mig"
        )
        hint = "Delete the pool and declare another, with a new name."
        if pool.policy.name and pool.policy.name == old.policy.name:
            document, field = inventory.policies[pool.policy.name].document, "schedule"
        else:
            document, field = inventory.pools[name].document, "gpuPolicy"
        yield document.error(("spec", field), "mig-change", message, hint)


def _moved_out_of_mig(base: DesiredState, new: DesiredState, inventory: Inventory) -> Iterator[Diagnostic]:
    kept = {name for name, pool in base.pools.items() if _is_mig(pool) and name in new.pools}
    if not kept:
        return
    names = node_names(base) | node_names(new)
    before, after = known_nodes(base, names), known_nodes(new, names)
    moves: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for node, pools in before.items():
        if len(pools) == len(after[node]) == 1 and pools[0] in kept:
            moves[pools[0], after[node][0]].append(node)
    for source in sorted(kept):
        globs = set(filter(is_glob, base.pools[source].nodes))
        for name, pool in new.pools.items():
            same_selector = pool.selector is not None and pool.selector == base.pools[source].selector
            if taken := ["the nodes of its selector"] if same_selector else sorted(globs & set(pool.nodes)):
                moves.setdefault((source, name), taken)
    for (source, target), nodes in moves.items():
        pool = new.pools[target]
        if source != target and not _is_mig(pool):
            message = (
                f"the pool {target!r} can't take {first_few(nodes, 1)} while the mig pool {source!r} exists"
            )
            hint = f"Delete the pool {source!r}, and declare another for the nodes that stay in MIG."
            path = ("spec", "nodes" if pool.nodes else "selector")
            yield inventory.pools[target].document.error(path, "mig-move", message, hint)


def _stranded(base: DesiredState, new: DesiredState, inventory: Inventory) -> Iterator[Diagnostic]:
    # A label that the repo used to set is the repo's: agents are unlikely to have taken it over.
    ours = {key for pool in base.pools.values() for key in pool.labels}
    ours.update(base.cluster.labels, *(node.labels for node in base.nodes.values()))
    reported = agent_keys(inventory)
    before = Feasibility(base, known_nodes(base), reported, ours)
    after = Feasibility(new, known_nodes(new), reported, ours)
    warned = set()
    for job_id, job in new.jobs.items():
        old = base.jobs.get(job_id)
        if old is None or job.matrix in warned:
            continue
        if (obstacle := after.obstacle(job.terms)) and not before.obstacle(old.terms):
            warned.add(job.matrix or job_id)
            yield infeasible_warning(inventory, job, obstacle, "stranded", "can still")


def _is_mig(pool: Pool) -> bool:
    return pool.policy.schedule == "mig"
