"""The local back end: the fleet's store and the real agent, in the process of the command that was run."""

from reconciler.backends.local.backend import LocalBackend
from reconciler.backends.local.folder import default_state_dir, stored_state
from reconciler.backends.local.machines import this_machine

__all__ = ["LocalBackend", "default_state_dir", "stored_state", "this_machine"]
