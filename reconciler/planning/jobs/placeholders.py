"""Stand-ins for commands that `import` couldn't know. They are never run or recorded, and stop nothing."""

from msgspec.structs import replace

from reconciler.model.policy import PLACEHOLDER, Policy

_HOOKS = ("setup", "reset", "verify")


def is_placeholder(command: tuple[str, ...]) -> bool:
    return bool(command) and command[0] == PLACEHOLDER


def placeholder_hooks(policy: Policy) -> list[str]:
    if not (policy.setup or policy.reset or policy.verify):
        return []
    return [hook for hook in _HOOKS if is_placeholder(getattr(policy, hook))]


def with_recorded_hooks(policy: Policy, recorded: Policy) -> Policy:
    """The policy, with the recorded hook wherever it has only a placeholder."""
    hooks = placeholder_hooks(policy)
    return replace(policy, **{hook: getattr(recorded, hook) for hook in hooks}) if hooks else policy
