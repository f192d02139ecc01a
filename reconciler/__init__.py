"""Run a GPU cluster from a git repo. `Client` runs jobs on one from Python.

These names are imported when they are first used, since every command and every agent passes through here.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reconciler.client.api import Client
    from reconciler.model.errors import ReconcilerError, StillRunning

__all__ = ["Client", "ReconcilerError", "StillRunning"]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'reconciler' has no attribute {name!r}")
        return getattr(
            import_module("reconciler.client.api" if name == "Client" else "reconciler.model.errors"), name
        )
