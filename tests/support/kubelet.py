"""Plays every node's kubelet. A Pod's container is a plain process here, with no privilege and no image.

The image `missing` can't be pulled. A working folder in a volume is one below the kubelet's own, so nothing has to
prepare it, and of the init containers only the checkout is run.
Logs are served as a kubelet serves them, through the API server, and only since their last rotation.
"""

import os
import re
import shutil
import signal
import ssl
import subprocess
import threading
import time
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from reconciler.backends.kubernetes.names import CHECKOUT
from reconciler.backends.kubernetes.pod_specs import ON_THE_HOST, PAUSE_AFTER_FAILURE
from tests.support.kube import ADDRESS, NODES, OURS, free_ports, node, pod_path

_SCHEDULE = "ack.node.gpu.schedule"
_INITIALIZING = {"waiting": {"reason": "PodInitializing"}}
_NEVER_CREATED = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}

POD_ADDRESS = "192.0.2.7"  # only reported; it is in a range kept for examples


def _now(fraction="", ahead=0):
    return (datetime.now(UTC) + timedelta(seconds=ahead)).strftime(f"%Y-%m-%dT%H:%M:%S{fraction}Z")


def _is_past_deadline(pod):
    taken_at, limit = pod["status"].get("startTime"), pod["spec"].get("activeDeadlineSeconds")
    return bool(taken_at and limit) and time.time() >= datetime.fromisoformat(taken_at).timestamp() + limit


def _checkout_of(pod):
    return next((each for each in pod["spec"].get("initContainers", ()) if each["name"] == CHECKOUT), None)


def _expanded(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def ack_resources(schedule):
    """What ACK's plugins offer of two 80 GiB GPUs."""
    shared = schedule in ("share", "cgpu", "core_mem")
    return {
        "nvidia.com/gpu": "2" if schedule == "default" else "0",
        "aliyun.com/gpu": "2" if schedule == "topology" else "0",
        "aliyun.com/gpu-mem": "160" if shared else "0",
        "aliyun.com/gpu-core.percentage": "200" if schedule == "core_mem" else "0",
    }


class _Log:
    def __init__(self, path):
        self.path = path  # has all the output
        self.lines = []  # since the last rotation, each with its time
        self.ahead = 0  # seconds that are added to those times

    def add(self, data):
        with self.path.open("ab") as file:
            file.write(data)
        for line in data.splitlines(keepends=True):
            if self.lines and not self.lines[-1][1].endswith(b"\n"):
                self.lines[-1][1] += line
            else:
                self.lines.append([_now(".%f000", self.ahead).encode(), line])

    def served(self, query):
        lines = self.lines[-int(query.get("tailLines", 0)) :]
        data = b"".join(b" ".join(each) if query.get("timestamps") else each[1] for each in lines)
        return data[: int(query.get("limitBytes", 1 << 40))]


class _Container:
    def __init__(self, process, log):
        self.process = process
        self.started_at = _now()
        self.copier = threading.Thread(target=self._copy, args=(log,), daemon=True)
        self.copier.start()
        self.kill_at = None
        self.past_deadline = False

    def _copy(self, log):
        with self.process.stdout as output:
            while data := output.read1():
                log.add(data)

    def signal(self, number):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


class Kubelet:
    def __init__(self, plane, folder, pause=0.04):
        """It lists every Pod after each `pause`, which costs much where there are many."""
        self._pause = pause
        self.plane = plane
        self.folder = folder
        self.path = os.environ["PATH"]
        self.pod_address = POD_ADDRESS
        self.started = []  # the names of Pods
        self.frozen = set()  # nodes that do nothing for now
        self._containers = {}
        self._logs = {}
        self._gang_ports = {}
        self._ack_nodes = {}
        self._stopping = threading.Event()
        self._failure = None
        folder.mkdir()
        self._server = ThreadingHTTPServer((ADDRESS, 0), self._log_handler())
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(plane.certificate, plane.key)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add_node(self, name, **options):
        self.plane.post(NODES, node(name, port=self._server.server_port, **options))

    def add_ack_node(self, name, schedule="default"):
        """Its resources follow its label."""
        self.add_node(name, resources=ack_resources(schedule), labels={_SCHEDULE: schedule})
        self._ack_nodes = self._ack_nodes | {name: schedule}

    def rotate_log(self, pod):
        """As if a minute had passed, since a reader tells the files apart by the times of their first lines."""
        log = self._logs[pod["metadata"]["name"]]
        log.ahead += 60
        log.lines = []

    def stop(self):
        self._stopping.set()
        self._thread.join()
        self._server.shutdown()
        self._server.server_close()
        for container in self._containers.values():
            container.signal(signal.SIGKILL)
            container.process.wait()
        if self._failure:
            raise self._failure

    def _run(self):
        try:
            while not self._stopping.wait(self._pause):
                self._offer_resources()
                was_frozen = set(self.frozen)  # a list from before a thaw may be out of date
                for pod in self.plane.items("/api/v1/pods"):
                    if pod["spec"].get("nodeName") not in (None, *was_frozen, *self.frozen):
                        self._sync(pod)
        except Exception as error:
            self._failure = error

    def _offer_resources(self):
        for name, schedule in self._ack_nodes.items():
            wanted = self.plane.get(f"{NODES}/{name}")["metadata"]["labels"][_SCHEDULE]
            if wanted != schedule:
                self._ack_nodes[name], offered = wanted, ack_resources(wanted)
                self.plane.patch(
                    f"{NODES}/{name}/status", {"status": {"capacity": offered, "allocatable": offered}}
                )

    def _sync(self, pod):
        about, spec, status = pod["metadata"], pod["spec"], pod["status"]
        container, grace = self._containers.get(about["uid"]), about.get("deletionGracePeriodSeconds")
        if status["phase"] in ("Succeeded", "Failed"):
            if grace:
                self.plane.delete(pod_path(pod), gracePeriodSeconds=0, preconditions={"uid": about["uid"]})
        elif container is None:
            if grace is not None:
                self._report(pod, "Failed", None)
            elif _is_past_deadline(pod):
                self._report(pod, "Failed", _NEVER_CREATED, "DeadlineExceeded")
            else:
                self._start(pod)
        elif (code := container.process.poll()) is not None:
            container.signal(signal.SIGKILL)
            container.copier.join()
            end = {"exitCode": code if code >= 0 else 128 - code, "finishedAt": _now()}
            end["startedAt"] = container.started_at
            phase = "Failed" if code or container.past_deadline else "Succeeded"
            self._report(
                pod, phase, {"terminated": end}, "DeadlineExceeded" if container.past_deadline else ""
            )
        elif container.kill_at is None:
            container.past_deadline = _is_past_deadline(pod)
            if container.past_deadline or grace is not None:
                container.kill_at = time.time() + (grace or spec["terminationGracePeriodSeconds"])
                container.process.terminate()
        elif time.time() >= container.kill_at:
            container.signal(signal.SIGKILL)

    def _start(self, pod):
        [spec], init = pod["spec"]["containers"], _checkout_of(pod)
        env = self._environment(spec)
        if spec["image"] == "missing" or env is None:
            reason = "ImagePullBackOff" if env else "CreateContainerConfigError"
            waiting = {"waiting": {"reason": reason, "message": "not found"}}
            if "containerStatuses" not in pod["status"]:
                self._report(pod, "Pending", *[_INITIALIZING, "", waiting] if init else [waiting])
            return
        if init and "initContainerStatuses" not in pod["status"]:
            end = self._initialize(pod, init)
            self._report(
                pod, "Failed" if end["exitCode"] else "Pending", _INITIALIZING, "", {"terminated": end}
            )
            return
        command = [_expanded(each, env) for each in spec["command"]]
        if spec.get("securityContext", {}).get("privileged"):
            assert tuple(command[: len(ON_THE_HOST)]) == ON_THE_HOST
            command = command[len(ON_THE_HOST) :]  # never run: it would enter this machine's own namespaces
            # No output is lost here.
            command = [each.replace(PAUSE_AFTER_FAILURE, ":") for each in command]
        self.started.append(pod["metadata"]["name"])
        try:
            process = subprocess.Popen(
                [shutil.which(command[0], path=self.path) or command[0], *command[1:]],
                env=env,
                cwd=self._workdir(pod, spec),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            end = {"exitCode": 128, "reason": "StartError", "message": str(error), "finishedAt": _now()}
            self._report(pod, "Failed", {"terminated": end})
        else:
            name = pod["metadata"]["name"]
            log = self._logs[name] = _Log(self.folder / f"{name}.log")
            container = self._containers[pod["metadata"]["uid"]] = _Container(process, log)
            self._report(pod, "Running", {"running": {"startedAt": container.started_at}})

    def _initialize(self, pod, spec):
        env, report = self._environment(spec), self.folder / f"{pod['metadata']['uid']}.report"
        report.touch()
        command = [
            report if each == spec["terminationMessagePath"] else _expanded(each, env)
            for each in spec["command"]
        ]
        done = subprocess.run(
            command,
            env=env,
            cwd=self._workdir(pod, spec),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        falls_back = done.returncode and spec["terminationMessagePolicy"] == "FallbackToLogsOnError"
        message = report.read_text() or (done.stdout + done.stderr if falls_back else "")
        return {"exitCode": done.returncode, "message": message, "finishedAt": _now()}

    def _workdir(self, pod, spec):
        wanted = Path(spec.get("workingDir") or self.folder)
        volumes = {each["name"]: each for each in pod["spec"].get("volumes", ())}
        for mount in spec.get("volumeMounts", ()):
            host_path = volumes[mount["name"]].get("hostPath")
            if (not host_path or host_path.get("type")) and wanted.is_relative_to(mount["mountPath"]):
                volume = self.folder / pod["metadata"]["uid"] / mount["name"]
                if host_path:
                    volume = self.folder / pod["spec"]["nodeName"] / host_path["path"].lstrip("/")
                wanted = volume / wanted.relative_to(mount["mountPath"])
                wanted.mkdir(parents=True, exist_ok=True)
                break
        return wanted

    def _environment(self, spec):
        """None where a secret is missing."""
        env = {"PATH": self.path}
        for each in spec.get("env", ()):
            if source := each.get("valueFrom", {}).get("secretKeyRef"):
                secret = self.plane.get(f"{OURS}/secrets/{source['name']}") or {}
                if source["key"] not in secret.get("data", {}):
                    return None
                env[each["name"]] = b64decode(secret["data"][source["key"]]).decode()
            else:
                env[each["name"]] = _expanded(each.get("value", ""), env)
        # In the place of DNS and a Pod's own network.
        if (master := env.get("MASTER_ADDR", "")).endswith(".svc"):
            host, service, namespace, _ = master.split(".")
            assert (
                self.plane.get(f"/api/v1/namespaces/{namespace}/services/{service}")["spec"]["clusterIP"]
                == "None"
            )
            port = self._gang_ports.setdefault(host, *free_ports(1))
            env |= {"MASTER_ADDR": ADDRESS, "MASTER_PORT": str(port)}
        return env

    def _report(self, pod, phase, state, reason="", init_state=None):
        [spec], is_up = pod["spec"]["containers"], phase == "Running"
        container = {
            "name": spec["name"],
            "image": spec["image"],
            "imageID": "",
            "ready": is_up,
            "restartCount": 0,
        }
        others = [each for each in pod["status"].get("conditions", ()) if each["type"] != "Ready"]
        status = {
            "phase": phase,
            "reason": reason,
            "observedGeneration": pod["metadata"]["generation"],
            "podIP": self.pod_address,
            "startTime": pod["status"].get("startTime") or _now(),
            "conditions": [*others, {"type": "Ready", "status": str(is_up)}],
            "containerStatuses": [container | {"state": state}] if state else [],
        }
        if init_state:
            status["initContainerStatuses"] = [container | {"name": CHECKOUT, "state": init_state}]
        self.plane.patch(f"{pod_path(pod)}/status", {"status": status}, may_fail=[404])

    def _log_handler(self):
        logs = self._logs

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                address = urlsplit(self.path)  # /containerLogs/NAMESPACE/POD/CONTAINER
                log = logs.get(address.path.split("/")[3])
                data = log.served(dict(parse_qsl(address.query))) if log else b""
                self.send_response(200 if log else 400)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def log_message(self, *_):
                pass

        return Handler
