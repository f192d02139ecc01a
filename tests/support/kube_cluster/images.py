"""The nodes' images, made of this machine's programs. No other image can be pulled."""

import hashlib
import io
import json
import platform
import re
import subprocess
import tarfile

from reconciler.backends.kubernetes.pod_specs import HOOK_IMAGE
from tests.support.kube import program

IMAGE = "localhost/busybox:1"
GIT_IMAGE = "localhost/git:1"  # busybox, git and bash
USER_IMAGE = "localhost/user:1"  # the same, whose user is 1000:1000
BARE_IMAGE = "localhost/bare:1"  # cat, sleep, touch and stat for that user, and no shell


def write_images(path):
    """In the format of `docker save`."""
    applets = subprocess.check_output([program("busybox"), "--list"], text=True).split()
    busybox = _layer(["busybox"], {name: "busybox" for name in applets if name != "busybox"})
    git = _layer(["git", "bash"], {"git-upload-pack": "git"})
    bare = _layer(["busybox"], dict.fromkeys(("cat", "sleep", "touch", "stat"), "busybox"))
    files, manifest = {}, []

    def stored(data):
        files[digest := hashlib.sha256(data).hexdigest()] = data
        return digest

    for tags, layers, user in (
        ([IMAGE, HOOK_IMAGE], [busybox], ""),
        ([GIT_IMAGE], [busybox, git], ""),
        ([USER_IMAGE], [busybox, git], "1000:1000"),
        ([BARE_IMAGE], [bare], "1000:1000"),
    ):
        digests = [stored(layer) for layer in layers]
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {
                "User": user,
                "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
                "Cmd": ["sleep", "999999"],  # as a Pod's sandbox
            },
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{each}" for each in digests]},
        }
        manifest.append({"Config": stored(json.dumps(config).encode()), "RepoTags": tags, "Layers": digests})
    with tarfile.open(path, "w") as tar:
        for name, data in (files | {"manifest.json": json.dumps(manifest).encode()}).items():
            tar.addfile(_entry(name, size=len(data)), io.BytesIO(data))


def _layer(programs, links):
    paths = {f"bin/{name}": program(name) for name in programs}
    libraries = subprocess.run(["ldd", *paths.values()], capture_output=True, text=True).stdout
    paths |= {path[1:]: path for path in re.findall(r"(/\S+) \(0x", libraries)}
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
        tar.addfile(_entry("tmp", type=tarfile.DIRTYPE, mode=0o1777))
        for name, path in paths.items():
            tar.add(path, name)
        for name, target in links.items():
            tar.addfile(_entry(f"bin/{name}", type=tarfile.SYMTYPE, linkname=target))
    return layer.getvalue()


def _entry(name, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry
