"""The volume from which a Pod unpacks its job's upload. It needs no server, and no route from the Pod to one.

The volume has the upload's packs, which makes each part a file, and a *recipe*: a shell script that puts the folder
together from those. So nothing is stored twice, and an image needs only `sh` and `gzip`.
"""

import shlex
from collections.abc import Iterator

from reconciler.backends.kubernetes.api import KubeApi
from reconciler.backends.kubernetes.upload_packs import PackedContents, upload_store
from reconciler.wire.uploads import Manifest
from reconciler.wire.versions import Json

RECIPE = "recipe-1"  # the number is part of its ConfigMap's name, so raise it with any change of the script

# It runs in the working folder, with the volume's path in `parts`. It may have been interrupted there before.
_FUNCTIONS = """
folder() { [ -d "$1" ] || mkdir "$1"; }
link() { rm -f "$1"; ln -s -- "$2" "$1"; }
plain() { path=$1; shift; : >"$path"; for each; do gzip -dc "$parts/$each" >>"$path"; done; }
program() { plain "$@"; chmod +x "$1"; }
"""


def upload_volume(api: KubeApi, project: str, digest: str) -> Json:
    """Empty if the upload is lost: a working folder that has had it unpacked needs it no more.

    Its sources are optional for the same reason. A kubelet mounts a running Pod's volumes again when it restarts.
    """
    contents, store = PackedContents(api), upload_store(api)
    manifest = store.manifest(project, digest)
    if manifest is None or not store.has(project, digest):
        return {"emptyDir": {}}
    recipe = contents.write_derived(project, digest, RECIPE, "\n".join(_recipe(manifest)).encode())
    packs = (recipe, *contents.packs_with(project, manifest.part_sizes()))
    return {"projected": {"sources": [{"configMap": {"name": name, "optional": True}} for name in packs]}}


def _recipe(manifest: Manifest) -> Iterator[str]:
    """The manifest has been checked, so no path leaves the folder or lies below a link."""
    yield _FUNCTIONS
    for path in sorted(manifest.folders):
        yield shlex.join(["folder", f"./{path}"])
    for path, file in manifest.files.items():
        yield shlex.join(["program" if file.executable else "plain", f"./{path}", *file.parts])
    for path, target in manifest.links.items():
        yield shlex.join(["link", f"./{path}", target])
