"""The base of every value that is stored or sent."""

import hashlib

import msgspec

MILLION = 1_000_000
"""Quotas, weights and percentages are whole millionths, so that sums are exact."""


class Value(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    """Immutable, with camelCase JSON. Defaults are left out, so a stored field's default may never change."""


def digest(value: object) -> str:
    """A short hash of a value's content, the same in every release."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:20]
