"""The release that is installed, which agents report and `--version` prints."""


def installed_version() -> str:
    from importlib.metadata import version

    return version("gpu-reconciler")
