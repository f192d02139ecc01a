"""Kubeconfigs, credentials and the manifests that we ship."""

import json
import os
import sys
from base64 import b64decode

import pytest
import yaml

from reconciler.backends.kubernetes import credentials
from reconciler.backends.kubernetes.api import NODES, KubeApi
from reconciler.backends.kubernetes.objects import Lease
from reconciler.model.errors import ReconcilerError
from tests.support.kube import ADDRESS, DEPLOY, OURS, free_ports, job

pytestmark = pytest.mark.xdist_group("kubernetes")
EXEC = "client.authentication.k8s.io/v1"


def plugin(script):
    return {"exec": {"apiVersion": EXEC, "command": "sh", "args": ["-c", script], "interactiveMode": "Never"}}


def test_a_credential_plugin_is_run_again_when_its_token_is_refused(open_backend, plane, kubelet, tmp_path):
    def offer(token):
        answer = {"apiVersion": EXEC, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / "answer").write_text(json.dumps(answer))

    kubelet.add_node("n0")
    offer("stale")
    backend = open_backend(config=plane.write_config(tmp_path / "config", plugin(f"cat {tmp_path}/answer")))
    offer(plane.account_token)
    assert list(backend.observe().nodes) == ["n0"]


def test_in_a_pod_its_service_account_is_used(plane, tmp_path, monkeypatch):
    from kubernetes.config import incluster_config

    (tmp_path / "token").write_text(plane.account_token)
    (tmp_path / "namespace").write_text("elsewhere\n")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(plane.certificate))
    monkeypatch.setattr(credentials, "_ACCOUNT_NAMESPACE", tmp_path / "namespace")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", ADDRESS)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", plane.server.rpartition(":")[2])
    api = KubeApi(credentials.Credentials())
    assert (api.namespace, json.loads(api.send("GET", NODES))["kind"]) == ("elsewhere", "NodeList")


def test_each_way_of_failing_to_connect_says_why(open_backend, plane, tmp_path):
    (tmp_path / "garbled").write_text("contexts: 3")
    nowhere = f"https://{ADDRESS}:{free_ports(1)[0]}"
    cases = {
        "there is no kubeconfig": tmp_path / "none",
        "can't use the kubeconfig": tmp_path / "garbled",
        "plugin failed.*log in first": plane.write_config(
            tmp_path / "a", plugin("echo log in first >&2; false")
        ),
        "Unauthorized": plane.write_config(tmp_path / "b", {"token": "wrong"}),
        "can't reach Kubernetes": plane.write_config(tmp_path / "c", {"token": "any"}, nowhere),
    }
    for message, config in cases.items():
        with pytest.raises(ReconcilerError, match=message):
            open_backend(config=config).observe()


def test_the_context_and_namespace_are_those_asked_for(lab, plane, tmp_path):
    context = {"name": "other", "context": {"cluster": "test", "user": "test", "namespace": "chosen"}}
    (tmp_path / "more").write_text(yaml.safe_dump({"contexts": [context]}))
    lab.env["KUBECONFIG"] = f"{plane.admin_config}{os.pathsep}{tmp_path / 'more'}"
    chosen = ["--kubernetes", "--context", "other"]
    assert lab.json("plan", *chosen)["target"]["location"].endswith("namespace chosen")
    assert lab.json("plan", *chosen, "--namespace", "default")["target"]["location"].endswith(
        "namespace default"
    )


@pytest.mark.parametrize("command", [("apply", "--yes"), ("token", "create", "--role", "read")])
def test_the_first_writer_creates_the_namespace(lab, plane, command):
    name = f"new-{command[0]}"
    path, where = f"/api/v1/namespaces/{name}", ("--kubernetes", "--namespace", name)
    lab.env["KUBECONFIG"] = str(plane.admin_config)
    lab.run("plan", *where)
    assert plane.get(path) is None
    lab.run(*command, *where)
    shipped = yaml.safe_load((DEPLOY / "namespace.yaml").read_text())["metadata"]["labels"]
    assert plane.get(path)["metadata"]["labels"].items() >= shipped.items()


def test_a_first_apply_that_is_refused_or_not_approved_creates_no_namespace(lab, plane):
    where = ("--kubernetes", "--namespace", "unwanted")
    lab.env["KUBECONFIG"] = str(plane.admin_config)
    assert "no terminal" in lab.run("apply", *where, status=1).stderr
    lab.write("jobs", job("bare", image=None))
    assert "needs an `image`" in lab.run("apply", "--yes", *where, status=1).stderr
    assert plane.get("/api/v1/namespaces/unwanted") is None


def test_secrets_are_set_by_whoever_may_write_them(lab, plane, tmp_path):
    def stored():
        data = plane.get(f"{OURS}/secrets/reconciler-project-team-a").get("data", {})
        return {name: b64decode(value) for name, value in data.items()}

    (tmp_path / "value").write_text("s3\n")
    options = ("--from-file", tmp_path / "value", "--kubernetes")
    assert "your own kubeconfig" in lab.run("secret", "set", "team-a/one", *options, status=1).stderr
    lab.env["KUBECONFIG"] = str(plane.admin_config)
    for name in ("one", "two"):
        lab.run("secret", "set", f"team-a/{name}", *options)
    assert stored() == {"one": b"s3", "two": b"s3"}
    assert [each["name"] for each in lab.json("secret", "list", "--kubernetes")] == ["one", "two"]
    lab.run("secret", "delete", "team-a/one", "--kubernetes")
    assert stored() == {"two": b"s3"}
    assert "no secret" in lab.run("secret", "delete", "team-a/one", "--kubernetes", status=1).stderr


def test_a_writer_that_may_not_create_the_namespace_says_what_to_do(plane, request):
    role = "--clusterrole=system:kube-scheduler"  # it may create Leases anywhere, and no namespace
    plane.kubectl("create", "clusterrolebinding", "wide", role, "--serviceaccount=reconciler:reconciler")
    request.addfinalizer(lambda: plane.kubectl("delete", "clusterrolebinding", "wide"))
    api = KubeApi(credentials.Credentials(kubeconfig=str(plane.config)), "absent")
    with pytest.raises(ReconcilerError, match="has no namespace absent, and refused to create it"):
        api.create("leases", Lease, {"metadata": {"name": "any"}})


def test_without_the_extra_it_says_what_to_install(lab):
    without = "import sys; sys.modules['kubernetes'] = None; from reconciler.cli.main import main; main()"
    done = lab.run("plan", "--kubernetes", status=1, command=[sys.executable, "-c", without])
    assert "pip install 'gpu-reconciler[kubernetes]'" in done.stderr


def test_the_server_accepts_the_manifests(plane):
    accepted = plane.kubectl("apply", "--dry-run=server", "--kustomize", DEPLOY, "--output=name")
    assert {"deployment.apps/reconciler", "service/reconciler"} <= set(accepted.split())
