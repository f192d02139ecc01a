"""Resolves the repo's one Cluster document."""

from msgspec.structs import replace

from reconciler.model.desired import Cluster, DcgmExporter, FairShare, FolderClaims, KubernetesSettings
from reconciler.model.diagnostics import Diagnostic
from reconciler.model.hardware import DETECTED_LABELS
from reconciler.model.selector_syntax import normalized
from reconciler.model.taints import distinct_tolerations
from reconciler.repo.documents.cluster import FairShareSpec
from reconciler.repo.documents.entries import API_VERSION
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules


def resolve_cluster(inventory: Inventory) -> tuple[Cluster, LabelRules]:
    """They come together: the rules need its policy labels, and its own labels need the rules."""
    if not inventory.clusters:
        if not inventory.may_be_unread("Cluster"):
            hint = (
                f"Check the folder, add a document with apiVersion: {API_VERSION} and kind: Cluster,"
                " or start one with `reconciler init DIR`."
            )
            problem = Diagnostic("error", "", 1, 1, "no-cluster", "the repo has no Cluster", hint)
            inventory.problems.append(problem)
        return Cluster(""), LabelRules(inventory, Cluster(""))
    entry, *others = inventory.clusters.values()
    for other in others:
        message = f"a repo has one Cluster, and {entry.name!r} is declared at {entry.document.file_and_line}"
        inventory.error(other, None, "duplicate-name", message, "Give each cluster its own folder.")
    spec = entry.spec
    cluster = Cluster(entry.name, spec.backend, dict(sorted(spec.labels.items())))
    if settings := spec.kubernetes:
        wanted = settings.folder_claims
        claims = FolderClaims(wanted.size, wanted.storage_class_name) if wanted else None
        named = settings.dcgm_exporter
        exporter = DcgmExporter(named.namespace, named.selector, named.port) if named else None
        cluster = replace(
            cluster,
            kubernetes=KubernetesSettings(
                settings.resources, settings.hook_image, settings.resolved(), claims, exporter
            ),
        )
    if spec.fair_share and (changed := _changed_settings(spec.fair_share)):
        cluster = replace(cluster, fair_share=FairShare(**changed))
    if spec.time_zone != cluster.time_zone:
        cluster = replace(cluster, time_zone=spec.time_zone)
    if "policyLabels" in entry.bad_fields:
        inventory.mark_unread(entry)
    if keys := spec.policy_labels:
        cluster = replace(cluster, schedule_label=keys.schedule, placement_label=keys.placement)
        if keys.schedule == keys.placement or DETECTED_LABELS.keys() & {keys.schedule, keys.placement}:
            message = "the policy labels must differ from each other and from the detected labels"
            inventory.error(entry, ("policyLabels",), "conflict", message, "Choose other keys.")
    rules = LabelRules(inventory, cluster)
    rules.check_labels(entry)
    if defaults := spec.job_defaults:
        constraints = normalized(rules.selector(entry, ("jobDefaults", "constraints"), defaults.constraints))
        tolerations = distinct_tolerations(defaults.tolerations)
        cluster = replace(cluster, default_constraints=constraints, default_tolerations=tolerations)
    return cluster, rules


def _changed_settings(spec: FairShareSpec) -> dict[str, float]:
    """Those that differ from their defaults.

    The content hash leaves out a field only if it is the default object itself. An equal copy would give a
    repo that spells out a default another hash than one that doesn't.
    """
    defaults = FairShare()
    return {name: value for name, value in spec if value not in (None, getattr(defaults, name))}
