"""One container, from the pull to its removal. The runtime's client is only a pipe for its output.

A container outlives that client, so whether it runs and how it ended are always asked of the runtime.
"""

import json
import os
import re
import resource
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from reconciler.agent.supervisor import privileges
from reconciler.agent.supervisor.files import Json
from reconciler.agent.supervisor.processes import MARKER, family
from reconciler.agent.supervisor.steps import Failed, Steps, Stopped
from reconciler.agent.supervisor.tree import Tree
from reconciler.agent.supervisor.watch import SHUT_DOWN, Watch

# Of an image that sets none.
USUAL_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}

_ALIVE = ("running", "paused", "stopping", "restarting")
_OVER = ("exited", "stopped", "dead", "removing")
_ANSWER_SECONDS = 60.0
_POLL_SECONDS = 1.0
_LAST_OUTPUT_SECONDS = 2.0


class Container:
    """A replica's Podman or Docker container: creates it, runs it, and asks the runtime how it ended."""

    def __init__(self, runtime: str, token: str, tree: Tree, watch: Watch) -> None:
        self._runtime = runtime
        self._token = token
        self._name = name_of(token)
        self._tree = tree
        self._watch = watch
        self._state: Json = {}  # as last heard; empty where there is no such container
        self._silent_since: float | None = None

    def run(self, spec: Json, steps: Steps) -> Json:
        try:
            self._create(spec, steps)
            steps.check()
            for source in spec["mountSources"]:  # again, since a pull leaves time to swap in a link
                if os.path.realpath(source) != source:
                    raise Failed(f"can't mount {source}: it has become a link")
            steps.start([self._runtime, "start", "--attach", self._name], os.environ)
        except OSError as error:
            self.remove()
            raise Failed(f"can't start its container: {error}") from error
        except (Failed, Stopped):
            self.remove()
            raise
        end = self.follow(steps)
        if not self._has_started() and self._state and not end.get("interrupted"):
            raise Failed("can't start its container", logged=True)
        return end

    def follow(self, steps: Steps | None = None) -> Json:
        """Until it is gone. A supervisor that takes over has no `steps`, and gets no more of its output."""
        reason = self._wait(steps)
        if reason and not self._stop():
            reason = {}
        until = time.monotonic() + _LAST_OUTPUT_SECONDS
        while self._has_started() and self._tree.main_is_alive() and time.monotonic() < until:
            time.sleep(0.02)
        self._watch.end_leftovers()
        self.remove()
        code = self._state["ExitCode"] if self.has_exit_code else -1
        if reason:
            return {"state": "exited", "exitCode": code if code >= 0 else None, **reason}
        if code < 0:
            return {"state": "vanished", "message": "its container is gone, and left no exit code"}
        starved = {"message": "it ran out of memory"} if code and self._state.get("OOMKilled") else {}
        return SHUT_DOWN if _is_shutting_down() else starved | self._watch.own_end(code)

    @property
    def has_exit_code(self) -> bool:
        return self._state.get("Status") in _OVER and self._state.get("ExitCode", -1) >= 0

    def remove(self) -> None:
        self._ask("rm", "--force", "--volumes", self._name)

    def _create(self, spec: Json, steps: Steps) -> None:
        runtime, image = self._runtime, spec["image"]
        if self._ask("image", "inspect", "--format={{.Id}}", "--", image) is None:
            steps.say(f"pulling {image}")
            steps.run(f"pull {image}", [runtime, "pull", "--quiet", "--", image], os.environ)
        options = [f"--name={self._name}", *spec["options"], *self._limits(spec["limits"], steps)]
        options += self._locked_memory()
        command, variables = self._extended(spec)
        steps.run(
            "create its container",
            [runtime, "create", *options, "--env-file=/dev/stdin", "--", image, *command],
            os.environ | spec["clientEnv"],
            os.fsencode(f"{spec['envFile']}{variables}{MARKER}={self._token}\n"),
        )

    def _locked_memory(self) -> list[str]:
        """As much as the runtime may give: it would fail if it were asked for more."""
        is_podman = Path(self._runtime).name == "podman"
        if privileges.is_in_a_user_namespace():
            is_privileged = False  # as in LXC, where Docker's daemon isn't the machine's root either
        elif is_podman:
            is_privileged = privileges.may(privileges.RAISE_LIMITS)
        else:
            is_privileged = "rootless" not in (self._ask("info", "--format={{json .SecurityOptions}}") or "")
        if is_privileged:
            return ["--ulimit=memlock=-1:-1"]
        most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        if not is_podman:
            return [f"--ulimit=memlock={most}:{most}"]
        # It inherits ours. Given any one limit, Podman as root would raise others too, whether it may or not.
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
        return []

    def _extended(self, spec: Json) -> tuple[list[str], str]:
        """The command, and more lines for the env file, given the image's values (`model.commands.Extension`)."""
        if not spec.get("extensions"):
            return spec["command"], ""
        config = self._ask_json("image", "inspect", "--format={{json .Config}}", "--", spec["image"])
        if config is None:
            raise Failed(f"can't read the variables of {spec['image']}")
        inherited = USUAL_ENV | dict(each.partition("=")[::2] for each in config.get("Env") or ())
        values: dict[str, str] = {}
        for name, (around, alone) in spec["extensions"].items():
            value = inherited[name].join(around) if inherited.get(name) else alone
            if "\n" in value or "\r" in value:
                raise Failed(f"{name} extends its image's value, so it must be a single line")
            values[name] = value
        command = [re.sub("\0(.*?)\0", lambda found: values[found[1]], each) for each in spec["command"]]
        return command, "".join(f"{name}={value}\n" for name, value in values.items())

    def _limits(self, wanted: dict[str, str], steps: Steps) -> list[str]:
        """Without root, or on some kernels, a runtime can't limit everything, and fails if it is asked to."""
        if not wanted:
            return []
        info = self._ask_json("info", "--format={{json .}}") or {}
        able = {"cpu": info.get("CpuCfsQuota"), "memory": info.get("MemoryLimit")}  # Docker's
        able |= dict.fromkeys(info.get("host", {}).get("cgroupControllers") or (), True)  # Podman's
        if unable := [kind for kind in wanted if not able.get(kind)]:
            steps.say(f"{self._runtime} can't limit {' or '.join(unable)} here")
        return [option for kind, option in wanted.items() if able.get(kind)]

    def _wait(self, steps: Steps | None) -> Json:
        """Returns the reason to stop it; none once it has ended."""
        while not (reason := self._watch.reason_to_stop()):
            if self._tree.main_is_alive():
                self._watch.idle()
                continue
            if not self._is_alive():
                break
            if steps and self._silent_since is None:
                with suppress(OSError):
                    steps.start(
                        [self._runtime, "attach", "--no-stdin", "--sig-proxy=false", self._name], os.environ
                    )
            time.sleep(_POLL_SECONDS)
        return reason

    def _stop(self) -> bool:
        """False where it had ended by itself."""
        since, pause, signalled, tried = time.monotonic(), 0.05, False, False
        while self._is_alive():
            tried = True
            signalled = signalled or self._terminate()
            self._watch.reason_to_stop()  # the grace period may be edited
            left = since + self._watch.grace() - time.monotonic()
            if left <= 0:
                self._watch.end_mps_clients()
                if self._ask("kill", "--signal=KILL", self._name) is None:
                    self._watch.kill()
            time.sleep(min(pause, left) if left > 0 else pause)
            pause = min(pause * 1.5, _POLL_SECONDS)
        return tried or not self._has_started()

    def _terminate(self) -> bool:
        """The runtime signals only the command, through the container's init. We signal what is below that."""
        inside = {each.pid: each.parent for each in family([], [self._token])}
        if self._ask("kill", "--signal=TERM", self._name) is None:
            return False
        for pid, parent in inside.items():
            if inside.get(parent) in inside:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGTERM)
        return True

    def _has_started(self) -> bool:
        return self._state.get("Status") in _ALIVE + _OVER

    def _is_alive(self) -> bool:
        """While the runtime doesn't answer, it lives for a time, and for as long as any process of it does."""
        state = self._ask_json("container", "inspect", "--format={{json .State}}", self._name)
        if state is None and self._ask("ps", "--all", "--quiet", f"--filter=name={self._name}") != "":
            self._silent_since = self._silent_since or time.monotonic()
            return time.monotonic() - self._silent_since < _ANSWER_SECONDS or bool(self._tree.members())
        self._state, self._silent_since = state or {}, None
        return self._state.get("Status") in _ALIVE

    def _ask_json(self, *arguments: str) -> Json | None:
        with suppress(ValueError):
            answer = json.loads(self._ask(*arguments) or "")
            return answer if isinstance(answer, dict) else None
        return None

    def _ask(self, *arguments: str) -> str | None:
        """None where it fails."""
        code, said = _call(self._runtime, *arguments)
        return None if code else said


def name_of(token: str) -> str:
    return f"reconciler-{token}"


def is_starting(runtime: str, token: str) -> bool:
    code, status = _call(runtime, "container", "inspect", "--format={{.State.Status}}", name_of(token))
    return not code and status not in _ALIVE + _OVER


def _is_shutting_down() -> bool:
    """systemd stops a container's own scope long before it signals the supervisor."""
    return _call("systemctl", "is-system-running")[1] == "stopping"


def _call(*arguments: str) -> tuple[int, str]:
    try:
        done = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return -1, ""
    return done.returncode, done.stdout.decode(errors="replace").strip()
