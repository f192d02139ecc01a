"""What a Job runs, and the fields of that which need or exclude each other."""

from reconciler.model.jobs import Launch, Mount, Source
from reconciler.repo.documents.entries import Entry
from reconciler.repo.documents.job import JobSpec
from reconciler.repo.resolve.inventory import Inventory


def resolve_launch(inventory: Inventory, entry: Entry[JobSpec]) -> Launch:
    spec = entry.spec
    if not (spec.command or spec.image or entry.damaged & {"command", "image"}):
        message, hint = "spec.command is required", "Add command to spec, or an image that has its own."
        inventory.report("error", entry, ("command",), "missing-field", message, hint, at_key=True)
    if spec.source and spec.workdir:
        message = "source is checked out as the working folder, so there can be no workdir"
        inventory.error(entry, ("workdir",), "conflict", message, "Remove it, and use cd in the command.")
    return Launch(
        command=tuple(spec.command or ()),
        env=dict(sorted(spec.env.items())) if spec.env else {},
        workdir=spec.workdir,
        ports=tuple(sorted(spec.ports or ())),
        image=spec.image,
        mounts=_mounts(inventory, entry) if spec.mounts else (),
        source=Source(spec.source.repo, spec.source.ref) if spec.source else None,
        secrets=dict(sorted(spec.secrets.items())) if spec.secrets else {},
    )


def _mounts(inventory: Inventory, entry: Entry[JobSpec]) -> tuple[Mount, ...]:
    """By target, so that their order in the file restarts nothing."""
    if not entry.spec.image and "image" not in entry.damaged:
        message, hint = (
            "mounts has no effect without an image",
            "Add image, or use the node's paths directly.",
        )
        inventory.error(entry, ("mounts",), "no-effect", message, hint)
    mounts: dict[str, Mount] = {}
    for index, each in enumerate(entry.spec.mounts or ()):
        if each.target in mounts:
            message = f"two mounts have the target {each.target}"
            inventory.error(entry, ("mounts", index, "target"), "conflict", message, "Remove one.")
        mounts[each.target] = Mount(each.source, each.target, each.read_only)
    return tuple(mounts[target] for target in sorted(mounts))
