"""A plan for scripts."""

from msgspec.structs import asdict

from reconciler.model.review import MASS_REMOVAL_TRAILER, Review


def plan_json(review: Review) -> dict[str, object]:
    revision, warnings = review.revision, [*review.stranded, *review.plan.warnings]
    if review.mass_removal:
        allow = f"--allow-mass-removal, or the commit trailer `{MASS_REMOVAL_TRAILER}`"
        warnings.insert(0, f"mass removal: {review.mass_removal}; it needs {allow}")
    return asdict(review.plan) | {
        "warnings": warnings,
        "source": review.source,
        "revision": asdict(revision),
        "base": review.base or None,
        "changes": review.changes,
        "movedStarts": review.moved_starts,
        "timeZone": review.time_zone,
        "massRemoval": bool(review.mass_removal),
    }
