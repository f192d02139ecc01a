"""A real Kubernetes control plane on loopback, with no kubelet, and an administrator's hand on it."""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from reconciler.backends.kubernetes.names import ANNOTATION
from tests.support import cli
from tests.support.cli import PROJECT, eventually

PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl")
DEPLOY = PROJECT / "deploy" / "kubernetes"
NODES = "/api/v1/nodes"
OURS = "/api/v1/namespaces/reconciler"
THEIRS = "/api/v1/namespaces/default"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/reconciler/leases/reconciler"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
ADDRESS = "127.0.0.1"
_INSTALLED = ("kubernetes/bin", "containerd/bin", "containerd/usr/bin", "containerd/usr/lib/cni")
_ENDS_WITH_US = ("setpriv", "--pdeathsig=KILL") if shutil.which("setpriv") else ()  # even if we are killed
_CNI_FOLDERS = ("/usr/lib/cni", "/opt/cni/bin")


def program(name):
    """Where `.ci/run` puts it, or else on the path."""
    folders = (*(PROJECT / ".venv" / each for each in _INSTALLED), *os.get_exec_path(), *_CNI_FOLDERS)
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((ADDRESS, 0))).getsockname()[1] for _ in range(count)
        ]


def gpu_labels(count):
    return {
        "nvidia.com/gpu.count": str(count),
        "nvidia.com/gpu.memory": "81920",
        "nvidia.com/gpu.product": "A100",
    }


def node(name, resources=None, labels=None, taints=(), port=10250, gpus=2):
    """By default as NVIDIA's device plugin and feature discovery show two A100s."""
    capacity = {"cpu": "64", "memory": "512Gi", "pods": "110"} | (resources or {"nvidia.com/gpu": str(gpus)})
    return {
        "metadata": {"name": name, "labels": gpu_labels(gpus) | (labels or {})},
        "spec": {"taints": list(taints)},
        "status": {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": ADDRESS}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
            "nodeInfo": {"bootID": "first"},
        },
    }


def guest(name, node_name, resources=None, **metadata):
    """Somebody else's Pod."""
    container = {
        "name": "app",
        "image": "app",
        "command": ["sleep", "600"],
        "resources": {"limits": resources},
    }
    return {
        "metadata": {"name": name, **metadata},
        "spec": {"nodeName": node_name, "containers": [container]},
    }


def owned_by(kind, name="app"):
    """For `guest`. No such controller runs here."""
    owner = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": True}
    return {"ownerReferences": [owner]}


class ControlPlane:
    server_name = listen_address = advertised_address = ADDRESS
    disabled_admission = ("ServiceAccount", "TaintNodesByCondition")
    controllers = ("disruption-controller", "namespace-controller")

    def __init__(self, folder):
        self.folder = folder
        self.admin_config = folder / "admin.yaml"
        self.config = folder / "reconciler.yaml"  # as the service account that we ship
        self.audit_log = folder / "audit.log"
        self._processes = []
        self._token = secrets.token_hex(16)

    def start(self, *, for_tests=True):
        """For tests it has a scheduler and a few controllers, and lets a watch of Nodes be expired."""
        etcd, peer, port = free_ports(3)
        self._etcd = f"http://{ADDRESS}:{etcd}"
        self.server = f"https://{self.server_name}:{port}"
        self.certificate, self.key = (self.folder / "certs" / f"apiserver.{end}" for end in ("crt", "key"))
        self._start_etcd(self._etcd, f"http://{ADDRESS}:{peer}")
        self._start_api_server(self._etcd, port, *["--watch-cache-sizes=nodes#0"] * for_tests)
        eventually(self._is_ready, 120)
        self.write_config(self.admin_config, {"token": self._token})
        if for_tests:
            common = [f"--kubeconfig={self.admin_config}", "--leader-elect=false", "--secure-port=0"]
            self._spawn("kube-scheduler", *common)
            self._spawn("kube-controller-manager", *common, f"--controllers={','.join(self.controllers)}")
        self.kubectl("apply", "--validate=false", "-f", DEPLOY / "namespace.yaml", "-f", DEPLOY / "rbac.yaml")
        request = {"spec": {"expirationSeconds": 86400}}
        self.account_token = self.post(f"{OURS}/serviceaccounts/reconciler/token", request)["status"]["token"]
        self.write_config(self.config, {"token": self.account_token})

    def _start_etcd(self, clients, peers):
        self._spawn(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        )

    def _start_api_server(self, etcd, port, *options):
        key, tokens, audit = (self.folder / name for name in ("accounts.key", "tokens.csv", "audit.yaml"))
        key.write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        rule = {
            "level": "Metadata",
            "users": ["system:serviceaccount:reconciler:reconciler"],
            "verbs": ["list"],
        }
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
        audit.write_text(json.dumps(policy | {"rules": [rule]}))
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={self.listen_address}",
            f"--advertise-address={self.advertised_address}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={self.folder / 'certs'}",
            "--service-cluster-ip-range=127.77.0.0/24",
            f"--service-account-issuer={self.server}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            f"--disable-admission-plugins={','.join(self.disabled_admission)}",
            f"--audit-policy-file={audit}",
            f"--audit-log-path={self.audit_log}",
            *options,
        )

    def _spawn(self, name, *arguments):
        with (self.folder / f"{name}.log").open("w") as log:
            self._processes.append(
                subprocess.Popen(
                    [*_ENDS_WITH_US, program(name), *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            )

    def _is_ready(self):
        assert all(each.poll() is None for each in self._processes), f"see the logs in {self.folder}"
        with suppress(OSError, httpx.TransportError):
            trust, headers = ssl.create_default_context(cafile=self.certificate), self._authorization()
            self.http = httpx.Client(
                base_url=self.server, verify=trust, headers=headers, trust_env=False, timeout=120
            )
            return all(self.http.get(path).is_success for path in ("/readyz", THEIRS))
        return False

    def _authorization(self):
        return {"Authorization": f"Bearer {self._token}"}

    def stop(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()
        shutil.rmtree(self.folder / "etcd", ignore_errors=True)

    def write_config(self, path, user, server=None):
        cluster = {"server": server or self.server, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.write_text(yaml.safe_dump(config))
        return path

    def kubectl_command(self, *arguments):
        options = [f"--kubeconfig={self.admin_config}", f"--cache-dir={self.folder / 'cache'}"]
        return [program("kubectl"), *options, *map(str, arguments)]

    def kubectl(self, *arguments):
        done = subprocess.run(self.kubectl_command(*arguments), capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _call(self, method, path, body=None, may_fail=(), **options):
        response = self.http.request(method, path, json=body, **options)
        assert response.is_success or response.status_code in may_fail, response.text
        return response.json() if response.is_success else None

    def get(self, path):
        return self._call("GET", path, may_fail=[404])

    def items(self, path):
        return self.get(path)["items"]

    def post(self, path, body):
        return self._call("POST", path, body)

    def patch(self, path, body, may_fail=()):
        return self._call(
            "PATCH", path, body, may_fail, headers={"Content-Type": "application/merge-patch+json"}
        )

    def delete(self, path, **options):
        return self._call("DELETE", path, options or None, may_fail=[404, 409])

    def remove_pod(self, pod):
        """At once, past its finalizer."""
        path = pod_path(pod)
        self.patch(path, {"metadata": {"finalizers": None}}, may_fail=[404])
        self.delete(path, gracePeriodSeconds=0)

    def node(self, name):
        return self.get(f"{NODES}/{name}")

    def set_ready(self, name, status):
        """As if that had been so for years."""
        ready = {"type": "Ready", "status": status, "lastTransitionTime": "2020-01-01T00:00:00Z"}
        self.patch(f"{NODES}/{name}/status", {"status": {"conditions": [ready]}})

    def taints(self, name):
        return {each["key"] for each in self.node(name)["spec"].get("taints", ())}

    def job_pods(self, *phases, namespace="reconciler"):
        """By job and rank."""
        pods = [
            (json.loads(pod["metadata"].get("annotations", {}).get(ANNOTATION, "{}")), pod)
            for pod in self.items(f"/api/v1/namespaces/{namespace}/pods")
        ]
        return {
            (annotation["job"], annotation.get("rank", 0)): pod
            for annotation, pod in sorted(pods, key=lambda each: each[0].get("serial", 0))
            if "job" in annotation and pod["status"]["phase"] in (phases or [pod["status"]["phase"]])
        }

    def forget_history(self):
        """As the API server has etcd do every five minutes."""
        version = self.get(NODES)["metadata"]["resourceVersion"]
        httpx.post(
            f"{self._etcd}/v3/kv/compaction", json={"revision": version}, trust_env=False
        ).raise_for_status()

    def lists_served(self):
        """The resources that the service account has listed so far."""
        return [json.loads(line)["objectRef"]["resource"] for line in self.audit_log.read_text().splitlines()]

    def wipe(self):
        for pod in self.items("/api/v1/pods"):
            self.remove_pod(pod)
        self._wipe_nodes()
        for path in (
            BUDGETS,
            LEASE,
            *(f"{OURS}/{each}" for each in ("configmaps", "limitranges", "secrets", "services")),
        ):
            self.delete(path)

    def _wipe_nodes(self):
        self.delete(NODES)


def pod_path(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])


def job(name, **spec):
    return cli.job(name, **{"image": "job"} | spec)


def ack_repo(lab, schedule, **hooks):
    """The pool `main` under this schedule, on ACK."""
    keys = {"schedule": "ack.node.gpu.schedule", "placement": "ack.node.gpu.placement"}
    lab.write("cluster", cli.doc("Cluster", "lab", policyLabels=keys, kubernetes={"resources": "ack"}))
    policy = cli.doc("GpuPolicy", schedule, schedule=schedule, hooks=hooks)
    lab.write("pools", policy, cli.doc("NodePool", "main", nodes=["gpu-*"], gpuPolicy=schedule))
