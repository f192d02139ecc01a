"""Run a GPU cluster from a git repo."""


def installed_version() -> str:
    from importlib.metadata import version

    return version("gpu-reconciler")
