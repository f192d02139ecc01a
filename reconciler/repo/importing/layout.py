"""Writes a survey as the files of a cluster repo."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from reconciler.model.desired import DEFAULT_GROUP, SimulatedMachine
from reconciler.model.names import natural_key
from reconciler.model.policy import DEFAULT_COMPUTE_POLICY, NO_POLICY, PLACEHOLDER, Policy, Rollout
from reconciler.model.quantities import format_cpu, format_duration, format_percent
from reconciler.model.taints import Taint, merge_taints
from reconciler.repo.documents.fields import LONGEST_NAME
from reconciler.repo.importing.survey import ACK_KEYS, OUR_KEYS, FoundPool, Survey, as_name
from reconciler.repo.writing.yaml_text import DocumentData, as_number, document, section, size_text, to_yaml

_MOST_IN_FILE = 1000
_DRAFT_NOTE = """\
# A draft: its pools hold stand-ins. Applied to the real cluster, it would drain every node and stop every job.
# Put the real nodes in pools.yaml, delete machines.yaml, and add the projects and jobs.
# Only then give this Cluster the real one's `backend` and name.
"""


def files_of(survey: Survey, cluster: str) -> dict[str, bytes]:
    keys = dict(zip(("schedule", "placement"), survey.keys, strict=True)) if survey.keys != OUR_KEYS else None
    on_ack = {"resources": "ack"} if survey.keys == ACK_KEYS else None
    # Without it, an `apply` that lacks --kubernetes would run the jobs on this machine.
    backend = "kubernetes" if survey.backend == "kubernetes" else None
    settings = {
        "backend": "local" if survey.is_draft else backend,
        "policyLabels": keys,
        "kubernetes": on_ack,
    }
    policies = _policy_names(survey.pools)
    pools: list[DocumentData] = []
    exceptions: list[DocumentData] = []
    for name, pool in sorted(_pool_names(survey.pools).items(), key=lambda each: natural_key(each[0])):
        labels, taints = _shared(pool)
        pools.append(_pool(name, pool, labels, taints, policies.get(pool.policy)))
        exceptions += _exceptions(pool, labels, taints)
    files = {
        "cluster.yaml": [document("Cluster", cluster, settings)],
        "policies.yaml": [_policy(name, policy) for policy, name in policies.items()],
        "pools.yaml": pools,
        "node-exceptions.yaml": exceptions,
        **_in_files("machines", list(_machines(survey))),
        "projects.yaml": survey.projects,
    }
    # A project's name is part of a path here, and a snapshot may hold anything.
    for project, jobs in survey.jobs.items():
        files[f"jobs/{as_name(project, 'project')}/running.yaml"] = jobs
    texts = {name: to_yaml(documents) for name, documents in files.items() if documents}
    if survey.is_draft:
        texts["cluster.yaml"] = _DRAFT_NOTE + texts["cluster.yaml"]
    return {name: text.encode() for name, text in texts.items()}


def _in_files(stem: str, documents: list[DocumentData]) -> dict[str, list[DocumentData]]:
    """A Node may have hundreds of labels, so thousands of them would pass the limit on a file's size."""
    parts = (documents[at : at + _MOST_IN_FILE] for at in range(0, len(documents), _MOST_IN_FILE))
    return {f"{stem}{f'-{number}' * (number > 1)}.yaml": part for number, part in enumerate(parts, 1)}


def _pool_names(pools: list[FoundPool]) -> dict[str, FoundPool]:
    """Every name goes to a pool that has it before any is made up."""
    named: dict[str, FoundPool] = {}
    others = [pool for pool in pools if named.setdefault(as_name(pool.name, "pool"), pool) is not pool]
    for pool in others:
        named[as_name(pool.name, "pool", named)] = pool
    return named


def _policy_names(pools: list[FoundPool]) -> dict[Policy, str]:
    names: dict[Policy, str] = {}
    for policy in dict.fromkeys(pool.policy for pool in pools if pool.policy != NO_POLICY):
        names[policy] = as_name(policy.name, policy.schedule, names.values())
    return names


def _policy(name: str, policy: Policy) -> DocumentData:
    timeout = format_duration(policy.hook_timeout) if policy.hook_timeout != NO_POLICY.hook_timeout else None
    usual = policy.compute_policy == DEFAULT_COMPUTE_POLICY.get(policy.schedule)
    hooks = {"setup": policy.setup, "reset": policy.reset, "verify": policy.verify, "timeout": timeout}
    spec = {
        "schedule": policy.schedule,
        "placement": policy.placement,
        "computePolicy": None if usual else policy.compute_policy,
        "migProfiles": policy.mig_profiles,
        "hooks": section(hooks),
    }
    return document("GpuPolicy", name, spec)


def _shared(pool: FoundPool) -> tuple[dict[str, str], tuple[Taint, ...]]:
    """A Node can change a label or add one, but not take one away. So only what all have is the pool's."""
    if not pool.nodes:
        return pool.labels, pool.taints
    labels = {}
    for key in pool.nodes[0].labels:
        values = Counter(node.labels.get(key) for node in pool.nodes)
        value, count = values.most_common(1)[0]
        if value is not None and None not in values and count > len(pool.nodes) / 2:
            labels[key] = value
    return labels, merge_taints(set.intersection(*(set(node.taints) for node in pool.nodes)))


def _pool(
    name: str, pool: FoundPool, labels: Mapping[str, str], taints: tuple[Taint, ...], policy: str | None
) -> DocumentData:
    nodes = sorted((node.name for node in pool.nodes), key=natural_key)
    spec = {
        "nodes": [pool.stand_in] if pool.stand_in else nodes,
        "labels": labels,
        "taints": list(map(str, taints)),
        "gpuPolicy": policy,
        "quotaGroup": None if pool.group == DEFAULT_GROUP else pool.group,
        "lostAfter": _lost_after(pool.rollout.lost_after),
        "maintenance": {"id": pool.maintenance_id, "run": [PLACEHOLDER]} if pool.maintenance_id else None,
        "rollout": _rollout(pool.rollout),
    }
    return document("NodePool", name, spec)


def _lost_after(seconds: float | None) -> str | None:
    if seconds == Rollout().lost_after:
        return None
    return "never" if seconds is None else format_duration(seconds)


def _rollout(rollout: Rollout) -> dict[str, object]:
    def fields(each: Rollout) -> dict[str, object]:
        share, window = each.max_unavailable_share, each.window
        return {
            "maxUnavailable": format_percent(share) if share else each.max_unavailable,
            "drainTimeout": format_duration(each.drain_timeout),
            "onTimeout": each.on_timeout,
            "ignoreProcesses": each.ignore_processes,
            "window": window and {"cron": window.cron, "duration": format_duration(window.duration)},
        }

    usual = fields(Rollout())
    return {key: value for key, value in fields(rollout).items() if value != usual[key]}


def _exceptions(
    pool: FoundPool, labels: Mapping[str, str], taints: tuple[Taint, ...]
) -> Iterator[DocumentData]:
    for node in sorted(pool.nodes, key=lambda each: natural_key(each.name)):
        spec = {
            "labels": {key: value for key, value in node.labels.items() if labels.get(key) != value},
            "taints": [str(taint) for taint in node.taints if taint not in taints],
            "state": node.state,
        }
        if section(spec):
            yield document("Node", node.name, spec)


def _machines(survey: Survey) -> Iterator[DocumentData]:
    """NAME-0, NAME-1 and so on are one document, where they are all alike."""
    specs = {name: _machine(survey.machines[name]) for name in sorted(survey.machines, key=natural_key)}
    families: defaultdict[str, list[str]] = defaultdict(list)
    for name in specs:
        stem, _, number = name.rpartition("-")
        families[stem if number.isdigit() and stem not in specs else ""].append(name)
    for stem, names in families.items():
        is_series = names == [f"{stem}-{index}" for index in range(len(names))] and len(stem) <= LONGEST_NAME
        if is_series and all(specs[name] == specs[names[0]] for name in names):
            yield document("SimulatedNode", stem, {"count": len(names)} | specs[names[0]])
            continue
        for name in names:
            if len(name) <= LONGEST_NAME:
                yield document("SimulatedNode", name, specs[name])
            else:
                survey.remark("names that are too long for a SimulatedNode have none", name)


def _machine(machine: SimulatedMachine) -> dict[str, object]:
    hardware = machine.hardware
    gpu = hardware.gpus[0] if hardware.gpus else None
    return {
        "gpus": len(hardware.gpus),
        "gpuModel": gpu and gpu.model,
        "gpuMemory": gpu and (size_text(gpu.memory) or "unknown"),
        "cpu": as_number(format_cpu(hardware.cpu)) or None,
        "memory": size_text(hardware.memory),
        "labels": machine.labels,
        "gpuLinks": [{"gpus": link.gpus, "bandwidth": link.bandwidth} for link in hardware.links],
    }
