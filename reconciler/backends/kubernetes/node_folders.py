"""Finds, measures and removes jobs' working folders on the nodes, by a short Pod on each that sees only those."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from reconciler.backends.kubernetes import names, pod_specs, statuses
from reconciler.backends.kubernetes.api import NODES, ApiError, KubeApi
from reconciler.backends.kubernetes.objects import KubeNode, Pod
from reconciler.backends.kubernetes.pod_settings import settings_in
from reconciler.backends.kubernetes.state import StoredState
from reconciler.model.errors import ReconcilerError
from reconciler.wire.versions import Json

_AT_ONCE = 32  # nodes
_LONGEST = 600  # seconds on one node
_MOST_FOLDERS = 2000  # on one node in one run, which is what fits in a Pod's spec
_FOLDER = re.compile(r"([^/\s]+)/([^/\s]+)\.(\w+)\.([0-9]{1,18})")
_FIND = 'for each in */*; do [ ! -d "$each" ] || echo "$each"; done'
# Removing a folder would also empty whatever is mounted inside it, such as a data set.
_MEASURE = """
then=$1; shift
for each; do
    if grep -qF -e " $PWD/$each " -e " $PWD/$each/" /proc/self/mounts; then echo "mounted $each"; continue; fi
    size=$(du -sk "./$each" 2>/dev/null | cut -f1)
    if [ "$then" = keep ] || rm -rf "./$each"; then echo "${size:-0} $each"; else echo "left $each"; fi
done"""
_NOT_DONE = {"mounted": "is kept, as a file system is mounted in it", "left": "is still there"}


class NodeFolder(NamedTuple):
    node: str
    path: str
    job: str
    store: str  # the start of its id
    serial: int
    size: int = 0


def create_short_pod(api: KubeApi, body: Json) -> Pod:
    """A ResourceQuota may want requests stated. Otherwise they are left to a LimitRange, which may forbid 0."""
    try:
        return api.call("POST", api.path("pods"), Pod, body)
    except ApiError as error:
        if "must specify" not in error.reason:
            raise
    body["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "0", "memory": "0"}}
    return api.call("POST", api.path("pods"), Pod, body)


class NodeFolders:
    """What goes wrong on a node is noted in `problems`, and holds up no other."""

    def __init__(self, api: KubeApi, state: StoredState) -> None:
        self._api, self._state = api, state
        self._top = names.job_folders(api.namespace)
        self.problems: dict[str, str] = {}
        self.is_forbidden = False  # by a policy of the cluster

    def find(self, nodes: Collection[str]) -> list[NodeFolder]:
        """A Node that has been deleted has none."""
        present = [each for each in self._api.list(NODES, KubeNode, {})[0] if each.name in nodes]
        self.problems |= {each.name: "it isn't ready" for each in present if not each.is_ready}
        found = []
        for node, lines in self._run(_FIND, {each.name: () for each in present if each.is_ready}).items():
            for match in filter(None, map(_FOLDER.fullmatch, lines)):
                job = "/".join(unquote(part.partition("@")[0]) for part in match.group(1, 2))
                found.append(NodeFolder(node, f"{self._top}/{match[0]}", job, match[3], int(match[4])))
        return found

    def measure(self, folders: Sequence[NodeFolder], *, remove: bool) -> list[NodeFolder]:
        """With their sizes, and less those that can't be removed."""
        by_node = defaultdict[str, dict[str, NodeFolder]](dict)
        for each in folders:
            if len(by_node[each.node]) < _MOST_FOLDERS:
                by_node[each.node][each.path.removeprefix(f"{self._top}/")] = each
            else:
                self.problems[each.node] = "it has more old folders; run gc again for those"
        arguments = {node: ("remove" if remove else "keep", *own) for node, own in by_node.items()}
        done = []
        for node, lines in self._run(_MEASURE, arguments).items():
            for said, _, name in (line.partition(" ") for line in lines):
                if (folder := by_node[node].get(name)) and said.isdecimal():
                    done.append(folder._replace(size=int(said) << 10))
                elif folder and said in _NOT_DONE:
                    self.problems[node] = f"{folder.path} {_NOT_DONE[said]}"
        return done

    def _run(self, script: str, arguments: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """By node, the lines that it printed."""

        def run(node: str) -> list[str]:
            try:
                return self._output(node, ("sh", "-c", script, "gc", *arguments[node])).splitlines()
            except ReconcilerError as error:
                self.problems[node] = f"can't get at its working folders: {error.message}"
                self.is_forbidden |= isinstance(error, ApiError) and error.is_by_policy
                return []

        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return dict(zip(arguments, pool.map(run, arguments), strict=True))

    def _output(self, node: str, command: Sequence[str]) -> str:
        api, record = self._api, self._state.records.nodes.get(node)
        assert self._state.accepted
        desired = self._state.accepted.desired
        image = pod_specs.hook_image(desired.cluster)
        settings = settings_in(desired, record.pool if record else "")
        body = pod_specs.folders_pod(node, self._top, command, image, settings, _LONGEST)
        pod = create_short_pod(api, body)
        try:
            self._await_success(pod)
            return api.pod_log(pod.name, {}).decode(errors="replace")
        finally:
            with suppress(ReconcilerError):
                api.delete(api.path("pods", pod.name), pod.metadata.uid)

    def _await_success(self, pod: Pod) -> None:
        began = time.monotonic()
        while not statuses.has_ended(pod):
            allowed = statuses.STUCK_SECONDS if statuses.is_starting(pod) else _LONGEST
            if statuses.is_stuck(pod) or time.monotonic() > began + allowed:
                raise ReconcilerError(statuses.start_obstacle(pod) or "its Pod took too long")
            time.sleep(0.5)
            pod = self._api.call("GET", self._api.path("pods", pod.name), Pod)
        if pod.status.phase != "Succeeded":
            end = statuses.exit_of(pod)
            raise ReconcilerError(pod.status.message or (end.message if end else "") or "its Pod failed")
