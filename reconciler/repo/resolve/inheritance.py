"""Orders pools by `extends` and projects by `parent`, and reports missing parents and cycles."""

from collections.abc import Mapping
from typing import Any

from reconciler.repo.documents.entries import Entry
from reconciler.repo.resolve.inventory import Inventory


def parents_first(inventory: Inventory, entries: Mapping[str, Entry[Any]], field: str) -> dict[str, str]:
    """Each name with its parent's, every parent before its children. A bad link is reported and cut."""
    ordered: dict[str, str] = {}
    for name in sorted(entries):
        chain: dict[str, str] = {}
        while name and name not in ordered:
            entry = entries[name]
            parent = getattr(entry.spec, field)
            chain[name] = parent
            if parent in chain:
                circle = " → ".join([*list(chain)[list(chain).index(parent) :], parent])
                inventory.error(
                    entry, (field,), "cycle", f"{field} goes in a circle: {circle}", "Remove one link."
                )
                chain[name] = ""
            elif parent and not inventory.check_reference(entry, field, entry.kind, parent, entries):
                chain[name] = ""
            name = chain[name]
        ordered.update(reversed(chain.items()))
    return ordered
