"""Lists the Nodes for `reconciler import`, without our own cordon, which would become a pool's taint."""

import msgspec

from reconciler.backends.kubernetes.api import NODES, KubeApi
from reconciler.backends.kubernetes.names import CORDON
from reconciler.backends.kubernetes.objects import KubeNode


def node_list(api: KubeApi) -> bytes:
    """Like `kubectl get nodes -o json`."""
    items = [
        {
            "metadata": {"name": node.name, "labels": node.metadata.labels},
            "spec": {
                "unschedulable": node.spec.unschedulable,
                "taints": [each for each in node.spec.taints if each.key != CORDON.key],
            },
            "status": {"capacity": node.status.capacity},
        }
        for node in api.list(NODES, KubeNode, {})[0]
    ]
    return msgspec.json.encode({"apiVersion": "v1", "kind": "NodeList", "items": items})
