"""Starts a cluster repo, under a name that doesn't take over a cluster which runs here already."""

import os
import re
from itertools import count
from pathlib import Path
from typing import NamedTuple

from reconciler.backends.local.folder import StateFolder, default_state_dir
from reconciler.model.errors import ReconcilerError
from reconciler.repo.documents.fields import check_name
from reconciler.repo.starter.install_source import given_source, own_source
from reconciler.repo.starter.layout import lay_out, top_of
from reconciler.repo.starter.writing import write_new

_LONGEST_DEFAULT_NAME = 60


class InitResult(NamedTuple):
    """What `init` wrote."""

    name: str
    files: list[Path]
    install_from: str
    warnings: list[str]


def start_repo(folder: Path, name: str | None, install_from: str | None) -> InitResult:
    folder = Path(os.path.realpath(folder))
    try:
        top = top_of(folder)
    except OSError as error:
        raise ReconcilerError(f"can't use {folder}: {error.strerror}", "Choose another folder.") from error
    name, warnings = _name_for(folder, name)
    source = own_source(top) if install_from is None else given_source(install_from, top)
    layout = lay_out(folder, top, name, source.spec)
    write_new(folder, layout.files)
    return InitResult(name, list(layout.files), source.spec, warnings + source.warnings + layout.warnings)


def _name_for(folder: Path, given: str | None) -> tuple[str, list[str]]:
    """State is found by cluster name, so applying a repo with the same name would stop the other's jobs."""
    if given is not None:
        clash = f"a cluster named {given!r} has state on this machine: applying this repo would stop its jobs"
        return given, [clash] if _has_state(check_name(given)) else []
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", folder.name).strip("_.-")[:_LONGEST_DEFAULT_NAME] or "cluster"
    if not _has_state(name):
        return name, []
    free = next(each for each in (f"{name}-{number}" for number in count(2)) if not _has_state(each))
    return free, [f"a cluster named {name!r} has state on this machine, so this one is {free!r}"]


def _has_state(name: str) -> bool:
    return StateFolder(default_state_dir(name)).holds_state()
