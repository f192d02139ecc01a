"""Fields that say how a job runs on its node: its image, mounts and source, and its project's Unix user."""

import posixpath
import re
from typing import Annotated

from pydantic import AfterValidator

from reconciler.model.errors import BadValue
from reconciler.repo.documents.fields import Boolean, Line, Section, check_argument, matching

_NOT_IN_A_REF = r"[\s:~^?*\[\\]|\.\.|@\{"
_OPTION_OR_HELPER = r"-|[A-Za-z][A-Za-z0-9+.-]*::"
_IMAGE = r"[A-Za-z0-9\[][A-Za-z0-9_.:/@\[\]-]{0,999}"
_USER = r"(?!\d+$)\w[\w.@\\-]{0,254}\$?"  # not a number
OBJECT_NAME = r"(?![^/]{254})[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
OBJECT_NAME_HINT = "Use lower-case letters, digits, '-' and '.'."


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise BadValue(f"{path!r} is not an absolute path", "Start it with /.")
    return check_argument(path)


def _target(path: str) -> str:
    path = posixpath.normpath("/" + _absolute(path).lstrip("/"))
    if path == "/":
        raise BadValue("a mount at / would hide the image", "Choose a folder, like /data.")
    return path


def _repo(address: str) -> str:
    if re.match(_OPTION_OR_HELPER, address) or not (address.startswith("/") or ":" in address):
        hint = "Write an https, ssh, git or file URL, USER@HOST:PATH, or an absolute path on the node."
        raise BadValue(f"{address!r} is not an address that a node can fetch", hint)
    return check_argument(address)


def _ref(name: str) -> str:
    if not name or re.search(_NOT_IN_A_REF, name):
        raise BadValue(f"{name!r} can't be the name of a git ref", "Write a branch, a tag or a commit.")
    return check_argument(name)


_IMAGE_HINT = "Write it like registry.example.org/team/app:1.2."
Image = Annotated[str, matching(_IMAGE, "the name of an image", _IMAGE_HINT)]
_USER_HINT = "Write a name that `id NAME` finds on the nodes."
UnixUser = Annotated[str, matching(_USER, "the name of a Unix user", _USER_HINT)]
ObjectName = Annotated[str, matching(OBJECT_NAME, "the name of a Kubernetes object", OBJECT_NAME_HINT)]


class MountSpec(Section):
    source: Annotated[Line, AfterValidator(_absolute)] = ""
    """A folder or file that is on the node."""
    claim: ObjectName = ""
    """On Kubernetes, a PersistentVolumeClaim in the jobs' namespace, in place of source."""
    target: Annotated[Line, AfterValidator(_target)]
    """Where it appears in the container."""
    read_only: Boolean = False
    """Default: false."""


class AllowedMountSpec(Section):
    source: Annotated[Line, AfterValidator(_absolute)] = ""
    """Exactly this path on the nodes."""
    claim: ObjectName = ""
    """On Kubernetes, a PersistentVolumeClaim, in place of source."""
    read_only: Boolean = False
    """Whether it may only be read. Default: false."""


def _names_one(mount: AllowedMountSpec) -> AllowedMountSpec:
    if bool(mount.source) == bool(mount.claim):
        raise BadValue("an allowed mount needs either a source or a claim", "Write it like {source: /data}.")
    return mount


AllowedMounts = list[Annotated[AllowedMountSpec, AfterValidator(_names_one)]]


class SourceSpec(Section):
    repo: Annotated[Line, AfterValidator(_repo)]
    """The address of a git repository."""
    ref: Annotated[Line, AfterValidator(_ref)] = "HEAD"
    """A branch, tag or commit, pinned when the job first starts. Default: the repository's default branch."""
