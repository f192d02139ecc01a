"""The cluster's name alone, so that read commands find their state even where the repo no longer loads."""

import re
from pathlib import Path

from reconciler.repo.reading.encoding import decode
from reconciler.repo.reading.trees import FolderTree
from reconciler.repo.reading.walk import Walk
from reconciler.repo.reading.yaml_file import read_yaml

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_SEPARATOR = re.compile(r"^---(?=\s|$)", re.MULTILINE)
_KIND = re.compile(r"""\bkind["']?\s*:\s*["']?Cluster\b""")
_NAME_FIELD = re.compile(
    rf"""\bmetadata["']?\s*:[\s{{]*["']?name["']?\s*:\s*["']?({_NAME})["']?\s*(?:[,}}]|$)""", re.MULTILINE
)
_COMMENT = re.compile(r"(?:^|[ \t])#.*", re.MULTILINE)


def find_cluster_name(folder: Path) -> str | None:
    """None where no name can be made out, or several: a guess could act on the wrong cluster."""
    names: set[str] = set()
    for content in Walk(FolderTree(folder)).read().values():
        text = decode(content)[0]
        if "Cluster" in text:
            for part in _SEPARATOR.split(text):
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
    bare = _COMMENT.sub("", text)
    return _NAME_FIELD.findall(bare) if _KIND.search(bare) else []
