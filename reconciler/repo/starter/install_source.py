"""Where CI installs reconciler from. It is on no package index, so installing by name could run a stranger's code."""

import json
import os
import re
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import NamedTuple

from reconciler.model.errors import ReconcilerError
from reconciler.wire.addresses import is_loopback

_EXAMPLES = "git+https://HOST/PATH@COMMIT, or a wheel's URL or path"
_FIX = f"Set INSTALL_FROM in the CI files to {_EXAMPLES}."
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://(?:(?P<user>[^/]*)@)?(?P<host>\[[^\]]*\]|[^/:?#]*)")


class InstallSource(NamedTuple):
    spec: str  # for pip; empty where it isn't known
    warnings: list[str]


def given_source(spec: str, top: Path) -> InstallSource:
    if _without_credentials(spec) != spec:
        hint = "Leave it out, and give CI the credentials as a secret."
        raise ReconcilerError("--install-from holds a user name or password, which would be committed", hint)
    if not spec.strip() or spec.lstrip().startswith("-"):
        raise ReconcilerError(f"--install-from {spec!r} is nothing that pip installs", f"Give {_EXAMPLES}.")
    return InstallSource(spec, _reachability_warnings(spec, top))


def own_source(top: Path) -> InstallSource:
    """Where this copy came from, as its installer recorded it (PEP 610)."""
    try:
        record = json.loads(distribution("gpu-reconciler").read_text("direct_url.json") or "")
        url, vcs, subdirectory = record["url"], record.get("vcs_info"), record.get("subdirectory")
        bare = _without_credentials(url).partition("?")[0]  # a query may be a signature
        spec = f"{vcs['vcs']}+{bare}@{vcs['commit_id']}" if vcs else bare
    except (PackageNotFoundError, ValueError, KeyError, TypeError):
        return InstallSource(
            "", [f"CI will fail: this copy has no record of where it was installed from. {_FIX}"]
        )
    spec += f"#subdirectory={subdirectory}" if subdirectory else ""
    dropped = [f"CI may need credentials for {spec}: those in its URL were left out"] if bare != url else []
    return InstallSource(spec, _reachability_warnings(spec, top) or dropped)


def _without_credentials(spec: str) -> str:
    url = _URL.search(spec)
    if url is None or url["user"] is None:
        return spec
    # An ssh user is part of the address. Over HTTP, a user alone is often a token.
    kept = f"{url['user'].partition(':')[0]}@" if url["scheme"].lower().endswith("ssh") else ""
    return spec[: url.start("user")] + kept + spec[url.start("host") :]


def _reachability_warnings(spec: str, top: Path) -> list[str]:
    url = _URL.search(spec)
    local = [f"CI can't reach {spec}, which is on this machine. {_FIX}"]
    if url:
        scheme, host = url["scheme"].lower(), url["host"].lower()
        if scheme.endswith("file") or is_loopback(host) or host.endswith(".localhost"):
            return local
        return [f"CI needs an ssh key to reach {spec}"] if scheme.endswith("ssh") else []
    if spec.startswith(("/", "~")) or ".." in Path(spec).parts:
        return local
    if "/" in spec or spec.startswith(".") or spec.endswith((".whl", ".tar.gz", ".zip")):
        absent = f"CI looks for {spec} from the top of the repository: commit it there"
        return [] if os.path.lexists(top / spec) else [absent]
    return [f"pip will look {spec} up by name, and on a public index that is not this product. {_FIX}"]
