"""The reference lists every field, command, flag and variable. `UPDATE_GOLDEN=1` writes the commands anew."""

import inspect
import json
import re
from enum import Enum

import pytest
import typer

from reconciler.cli.common.target_flags import TargetFlags
from reconciler.cli.main import build_app
from tests.support.cli import PROJECT
from tests.support.golden import assert_golden
from tests.support.manual import DOCS, PAGES, blocks

COMMANDS = DOCS / "reference/commands.md"
TOP = typer.main.get_command(build_app())
MORE_IN = {
    "../administrators/ci.md": ("init", "comment"),
    "../administrators/import.md": ("import",),
    "../researchers/submitting.md": ("submit", "delete", "prune"),
    "cluster-repo.md#files": ("schema",),
    "../administrators/plans.md": ("validate", "plan", "apply"),
    "../administrators/simulate.md": ("simulate", "history"),
    "../administrators/server.md": ("serve",),
    "../administrators/gpu-policies.md#taking-a-node-out": ("cordon", "uncordon"),
    "../administrators/local.md#the-state-folder": ("down",),
    "../researchers/inspecting.md": (
        "status",
        "jobs",
        "logs",
        "explain",
        "nodes",
        "pools",
        "labels",
        "events",
        "snapshot",
    ),
    "../administrators/monitoring.md#usage": ("usage",),
    "../administrators/agents.md": ("agent",),
    "../administrators/people.md#logging-in": ("login", "logout", "whoami"),
    "../administrators/security.md": ("token", "secret"),
    "../administrators/failures.md#backup-and-restore": ("backup", "restore"),
}


def all_commands():
    """With their headings in the help, by name: `plan`, `token create`."""
    for name, command in TOP.commands.items():
        verbs = getattr(command, "commands", {"": command})
        yield from ((command.rich_help_panel, f"{name} {verb}".strip(), each) for verb, each in verbs.items())


def is_flag(parameter):
    return parameter.param_type_name == "option"


def value_of(parameter, command):
    """Typer's own names for types differ from release to release, so only choices are taken from it."""
    if parameter.metavar:
        return re.sub(r"^\[(.*)\]$", r"\1", parameter.metavar)
    choices = re.search(r"[\w-]+(\|[\w-]+)+", parameter.get_help_record(typer.Context(command))[0])
    return choices[0] if choices else parameter.name.upper()


def row(parameter, command):
    value = "" if getattr(parameter, "is_flag", False) else value_of(parameter, command)
    names = ", ".join([*parameter.opts, *parameter.secondary_opts]) if is_flag(parameter) else ""
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    if default is True:
        default = parameter.opts[0]
    notes = [parameter.help or "", "Required." * (parameter.required and is_flag(parameter))]
    notes += [
        f"Default: `{default}`." if default else "",
        f"Or `{parameter.envvar}`." if parameter.envvar else "",
    ]
    meaning = re.sub(
        r"(?<=\s)--[a-z][\w-]*(?=[^`]*(`[^`]*`[^`]*)*$)", r"`\g<0>`", " ".join(filter(None, notes))
    )
    cells = f"`{f'{names} {value}'.strip()}`", meaning
    return "| " + " | ".join(each.replace("|", r"\|") for each in cells) + " |"


def table(parameters, command):
    rows = [row(each, command) for each in sorted(parameters, key=is_flag) if not each.hidden]
    return ["| Takes | Meaning |", "|---|---|", *rows, ""] if rows else []


def section(name, command):
    is_targeted = set(TargetFlags._fields) <= {each.name for each in command.params}
    own = [each for each in command.params if not (is_targeted and each.name in TargetFlags._fields)]
    usage = [f"reconciler {name}", "[FLAGS]" * any(map(is_flag, own)), "[TARGET FLAGS]" * is_targeted]
    for argument in (each for each in own if not is_flag(each)):
        value = value_of(argument, command) + "..." * (argument.nargs == -1)
        usage.append(value if argument.required else f"[{value}]")
    text = inspect.cleandoc(command.help).replace("\b\n", "")
    more = [
        f"More in [{page.partition('#')[0].rpartition('/')[2]}]({page}).\n"
        for page in MORE_IN
        if name.split()[0] in MORE_IN[page]
    ]
    return [f"### {name}\n", f"`{' '.join(filter(None, usage))}`\n", f"{text}\n", *table(own, command), *more]


def commands_text():
    groups = {}
    for heading, name, command in all_commands():
        groups.setdefault(heading, {})[name] = command
    status = TOP.commands["status"]
    target_flags = [each for each in status.params if each.name in TargetFlags._fields]
    lines = ["## Target flags\n", *table(target_flags, status)]
    for heading, commands in groups.items():
        index = ", ".join(f"[{name}](#{name.replace(' ', '-')})" for name in commands)
        lines += [f"## {heading}\n", f"{index}\n"]
        lines += [line for name, command in commands.items() for line in section(name, command)]
    return "\n".join(lines)


def test_the_page_of_commands_is_current():
    by_hand, marker, _ = COMMANDS.read_text(encoding="utf-8").partition(" -->\n")
    assert_golden(COMMANDS, f"{by_hand}{marker}\n{commands_text()}")
    assert [each.opts[0] for each in TOP.params if each.opts[0] not in by_hand] == []


def test_every_variable_is_listed():
    source = "".join(path.read_text(encoding="utf-8") for path in (PROJECT / "reconciler").rglob("*.py"))
    pages = [COMMANDS, DOCS / "researchers/running-jobs.md", DOCS / "administrators/gpu-policies.md"]
    listed = set(re.findall(r"`([A-Z_]+)`", "".join(page.read_text(encoding="utf-8") for page in pages)))
    assert set(re.findall(r'"((?:RECONCILER|XDG)_[A-Z_]+)"', source)) - listed == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_in_examples_exist(page):
    flags = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        for _, name, command in all_commands()
    }
    for block in blocks(page):
        for line in re.findall(r"(?:^|[|&;($] ?|do )reconciler ([^|&;)#\n]*)", block.text, re.MULTILINE):
            words = line.partition(" -- ")[0].split()
            name = words[0] if words[0] in flags else " ".join(words[:2])
            assert {each for each in words if re.fullmatch(r"--?[a-zA-Z][\w-]*", each)} <= flags[name], line


def fields(schema, definitions, path=""):
    """Like `rollout.onTimeout`, `mounts[].source` and `keys.KEY.type`."""
    if "$ref" in schema:
        return fields(definitions[schema["$ref"].rpartition("/")[2]], definitions, path)
    if "properties" not in schema and (choices := schema.get("anyOf")):
        found = [fields(each, definitions, path) for each in choices if each != {"type": "null"}]
        # Where a string will do, as for a taint, the other spellings are in labels.md.
        return {path} if {path} in found else set().union(*found)
    inner = {f"{path}.{name}".lstrip("."): each for name, each in schema.get("properties", {}).items()}
    inner |= {
        path + end: schema[key]
        for key, end in (("items", "[]"), ("additionalProperties", ".KEY"))
        if isinstance(schema.get(key), dict)
    }
    found = {each for name, part in inner.items() for each in fields(part, definitions, name)}
    return {re.sub(r"(\[\]|\.KEY)+$", "", each) for each in found} or {path}


def test_every_field_is_listed_under_its_kind():
    sections = dict(
        re.findall(
            r"^## (\w+)\n(.*?)(?=^## |\Z)",
            (DOCS / "reference/cluster-repo.md").read_text(encoding="utf-8"),
            re.M | re.S,
        )
    )
    any_kind = json.loads((PROJECT / "schemas" / "reconciler.json").read_text())
    for case in any_kind["allOf"]:
        kind = case["if"]["properties"]["kind"]["const"]
        first_cells = "".join(re.findall(r"^\|([^|]*)\|", sections[kind], re.MULTILINE))
        listed = set(re.findall(r"`([^`]+)`", first_cells))
        assert listed == fields(case["then"]["properties"]["spec"], any_kind["definitions"]), kind
