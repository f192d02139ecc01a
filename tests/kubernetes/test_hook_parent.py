"""The shell that runs a hook in its Pod, as each of the shells that a node may have. It needs no cluster."""

import os
import subprocess
import uuid
from contextlib import contextmanager

import psutil
import pytest

from reconciler.agent.reset_sequence import ResetStep
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation
from reconciler.backends.kubernetes.pod_specs import ON_THE_HOST, PAUSE_AFTER_FAILURE, hook_pod
from reconciler.model.desired import PodSettings
from reconciler.model.policy import NO_POLICY
from tests.support.cli import need
from tests.support.kube import program


@pytest.fixture(params=["dash", "bash", "busybox"])
def start(request):
    """In the place of the pause, it prints a line."""
    need(request.param, shell := program(request.param))

    @contextmanager
    def start(*hook):
        pod = hook_pod(
            "p", "n", PodAnnotation(VERSION), ResetStep("setup", NO_POLICY, hook), "i", PodSettings()
        )
        [container] = pod["spec"]["containers"]
        command = [each.replace(PAUSE_AFTER_FAILURE, "echo pause") for each in container["command"]]
        env = {each["name"]: each["value"].replace("$$", "$") for each in container["env"]}
        with subprocess.Popen(
            [each.replace("$$", "$") for each in command[len(ON_THE_HOST) :]],
            executable=shell,
            env=env | {"PATH": os.environ["PATH"]},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as parent:
            try:
                yield parent
            finally:
                parent.terminate()

    return start


def end_of(parent):
    output, errors = parent.communicate(timeout=60)
    assert errors == ""
    return parent.returncode, output


@pytest.mark.parametrize(
    ("script", "end"),
    [
        ("echo fine", (0, "fine\n")),
        ("echo broken >&2; exit 3", (3, "broken\npause\n")),
        ("kill -KILL $$", (137, "pause\n")),
    ],
)
def test_it_keeps_the_exit_code_and_pauses_only_after_a_failure(start, script, end):
    with start("sh", "-c", script) as parent:
        assert end_of(parent) == end


def test_a_missing_program_is_named(start):
    with start("no-such-program") as parent:
        code, output = end_of(parent)
    assert code == 127 and "no-such-program" in output


def test_arguments_arrive_as_they_are(start):
    arguments = ["", "a  b", "it's", '"$HOME" $$ $(id) `id` \\', "*", "two\nlines", "; é &"]
    with start("printf", "<%s>", *arguments) as parent:
        assert end_of(parent) == (0, "".join(f"<{each}>" for each in arguments))


@pytest.mark.parametrize(("code", "rest"), [(0, "saved\n"), (5, "saved\npause\n")])
def test_it_passes_sigterm_on_and_waits_for_the_hook(start, code, rest):
    script = f"trap 'echo saved; exit {code}' TERM; echo up; while :; do sleep 0.02; done"
    with start("sh", "-c", script) as parent:
        assert parent.stdout.readline() == "up\n"
        parent.terminate()
        assert end_of(parent) == (code, rest)


def test_a_hook_that_searches_command_lines_does_not_find_its_words_in_its_parent(start):
    word = uuid.uuid4().hex
    with start("sh", "-c", f"echo {word}; exec sleep 60") as parent:
        assert parent.stdout.readline() == f"{word}\n"
        assert word not in " ".join(psutil.Process(parent.pid).cmdline())
