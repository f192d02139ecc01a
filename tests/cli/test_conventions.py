"""What every command does alike: help, bad usage and Ctrl-C."""

import json
import re
import signal
import subprocess

import pytest
import typer

from reconciler.cli.main import build_app
from tests.support.cli import eventually, job


def test_help_names_arguments_as_they_are_typed():
    usages = set()
    for name, command in typer.main.get_command(build_app()).commands.items():
        for each in getattr(command, "commands", {name: command}).values():
            text = each.get_help(typer.Context(each, info_name=each.name))
            assert not re.search(r"<(bool|str|int|float|path|list)\b|\{[A-Z\[]|\[\[", text), text
            usages.add(text.splitlines()[0].removeprefix("Usage: "))
    assert usages > {"submit [OPTIONS] NAME [COMMAND...]", "delete [OPTIONS] JOB...", "serve [OPTIONS] [DIR]"}


@pytest.mark.parametrize(
    ("arguments", "cause", "command"),
    [
        ("plan --nope -o json", "--nope", "reconciler plan"),
        ("plan --output=json --base", "--base", "reconciler plan"),
        ("token create -ojson", "--role", "reconciler token create"),
        ("aply --output json", "aply", "reconciler"),
    ],
)
def test_bad_usage_is_json_where_that_is_asked_for(lab, arguments, cause, command):
    done = lab.run(*arguments.split(), status=1)
    found = json.loads(done.stdout)
    assert cause in found.pop("error") and cause in done.stderr
    assert found == {"hint": f"See `{command} --help`.", "diagnostics": []}


@pytest.mark.parametrize("arguments", ["plan -o json -o text --nope", "submit a -- train -o json"])
def test_bad_usage_prints_no_json_unasked(lab, arguments):
    assert lab.run(*arguments.split(), status=1).stdout == ""


def test_ctrl_c_speaks_of_going_on_only_in_apply(lab):
    def interrupted(process):
        process.send_signal(signal.SIGINT)
        return process.communicate(timeout=60)

    started = lab.top / "started"
    lab.write("jobs", job("a1", command=f"echo begun; touch {started}; sleep 600"))
    with lab.start("apply", "--yes", "--wait", "-o", "json", stderr=subprocess.PIPE) as applying:
        eventually(started.exists)
        output, said = interrupted(applying)
    assert "`reconciler apply` goes on" in said and json.loads(output)["error"] == "interrupted"
    with lab.start("logs", "-f", "a1", stderr=subprocess.PIPE) as following:
        assert following.stdout.readline() == "begun\n"
        assert interrupted(following) == ("", "\nInterrupted.\n")
