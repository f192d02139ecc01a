"""The tests' real Kubernetes control plane, on loopback and with no kubelet."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.support import kube

PACKAGES = "kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16"


def missing_programs(*others: str) -> list[str]:
    return [name for name in ("etcd", "kube-apiserver", "kubectl", *others) if not kube.program(name)]


@contextmanager
def control_plane(folder: Path) -> Iterator[kube.ControlPlane]:
    """Only etcd and the API server."""
    plane = kube.ControlPlane(folder)
    try:
        plane.start(for_tests=False)
        yield plane
    finally:
        plane.stop()


def create(plane: kube.ControlPlane, path: str, objects: Iterable[object]) -> None:
    with ThreadPoolExecutor(4) as pool:
        for _ in pool.map(lambda each: plane.post(path, each), objects):
            pass
