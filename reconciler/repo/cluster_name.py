"""Finds the cluster's name alone, so that read commands find their state even when the repo doesn't load."""

import re
from pathlib import Path

from reconciler.repo.reading.encoding import decode
from reconciler.repo.reading.file_finder import FileFinder
from reconciler.repo.reading.trees import FolderTree
from reconciler.repo.reading.yaml_file import SEPARATOR, read_yaml

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_KIND = r"""\bkind["']?\s*:\s*["']?Cluster\b"""
_NAME_FIELD = rf"""(?m)\bmetadata["']?\s*:[\s{{]*["']?name["']?\s*:\s*["']?({_NAME})["']?\s*(?:[,}}]|$)"""
_COMMENT = r"(?m)(?:^|[ \t])#.*"


def find_cluster_name(folder: Path) -> str | None:
    """None where no name can be made out, or several: a guess could act on the wrong cluster."""
    names: set[str] = set()
    for content in FileFinder(FolderTree(folder)).read().values():
        text = decode(content)[0]
        if "Cluster" in text:
            for part in re.split(SEPARATOR, text):
                if "Cluster" in part and "reconciler/" in part:
                    names.update(_names_in(part))
    return names.pop() if len(names) == 1 else None


def _names_in(text: str) -> list[str]:
    for document in read_yaml("", text.encode()).documents:
        match document.data:
            case {"kind": "Cluster", "metadata": {"name": str(name)}} if type(name) is str:
                return [name] if re.fullmatch(_NAME, name) else []
            case {"kind": str()}:
                return []
    bare = re.sub(_COMMENT, "", text)
    return re.findall(_NAME_FIELD, bare) if re.search(_KIND, bare) else []
