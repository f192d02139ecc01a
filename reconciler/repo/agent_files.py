"""What `agent run` reads: its config file, its labels, and the SimulatedNode of `--simulate`."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from reconciler.model.desired import Cluster, SimulatedMachine
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.names import first_few
from reconciler.model.selector_syntax import check_key
from reconciler.repo.documents.entries import read_entries
from reconciler.repo.documents.field_errors import unknown_field
from reconciler.repo.documents.fields import WrongType, parse_boolean
from reconciler.repo.load import in_order, invalid
from reconciler.repo.reading.files import read_file
from reconciler.repo.reading.source_file import Null, printable
from reconciler.repo.reading.yaml_file import read_yaml
from reconciler.repo.resolve.inventory import Inventory
from reconciler.repo.resolve.label_rules import LabelRules
from reconciler.repo.resolve.machines import resolve_machines

Setting = str | bool | Path | list[str] | dict[str, str]

_SETTING_TYPES: dict[str, type] = {
    "server": str,
    "token": str,
    "state-dir": Path,
    "name": str,
    "labels": dict,
    "simulate": Path,
    "address": str,
    "allow-root": bool,
    "default-user": str,
    "container-runtime": str,
    "allow-mount": list,
    "pass-env": list,
}


def read_config(path: Path) -> dict[str, Setting]:
    """By the flag's name. A path is relative to the file."""
    name = printable(str(path))
    file = read_yaml(name, read_file(path))
    problems, settings = file.problems, {}
    for index, document in enumerate(file.documents):
        if index or not isinstance(document.data, dict):
            message, hint = "a config file is one map", "Write lines like `name: gpu-0`."
            problems.append(document.error((), "wrong-type", message, hint))
            break
        for key, value in document.data.items():
            if key not in _SETTING_TYPES:
                problems.append(unknown_field(document, (key,), _SETTING_TYPES, page="administrators/agents"))
            elif type(value) is not Null:
                try:
                    settings[key] = _setting(_SETTING_TYPES[key], value, path.parent)
                except BadValue as error:
                    message = f"{key}: {error.message}"
                    problems.append(document.error((key,), "bad-value", message, error.hint))
    if problems:  # shown without their lines, since one may hold the token
        raise invalid(name, in_order(replace(each, source="") for each in problems))
    return settings


def parse_labels(texts: Collection[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in (pair.strip() for text in texts for pair in text.split(",") if pair.strip()):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise BadValue(f"the label {pair!r} has no value", "Write them like rack=r12,env=pytorch.")
        if labels.setdefault(key, value) != value:
            raise BadValue(f"the label {key!r} is given two values", "Keep one.")
    return _checked(labels)


def read_simulated(path: Path, name: str | None) -> tuple[str, SimulatedMachine]:
    """The node of that name, else one like the file's only SimulatedNode. Other kinds are ignored."""
    shown = printable(str(path))
    inventory = Inventory([read_entries(shown, read_file(path))])
    rules = LabelRules(inventory, Cluster(""))
    machines = resolve_machines(inventory, rules)
    errors = [each for each in inventory.problems if each.severity == "error"]
    if errors:
        raise invalid(shown, in_order(errors))
    if not machines:
        raise ReconcilerError(f"{shown} has no SimulatedNode", "Add one, with `spec: {gpus: 8}` or the like.")
    if name is None and len(machines) == 1:
        return next(iter(machines.items()))
    if name is None or (name not in machines and len(inventory.simulated) > 1):
        hint = f"Choose one with --name: {first_few(list(machines))}."
        raise ReconcilerError(f"{shown} has several nodes", hint)
    if name not in machines:  # its GPUs' UUIDs follow from its name
        [entry] = inventory.simulated.values()
        entry.spec.count, inventory.simulated = None, {name: entry}
        machines = resolve_machines(inventory, rules)
    return name, machines[name]


def _setting(kind: type, value: object, folder: Path) -> Setting:
    if kind is dict:
        if isinstance(value, dict):
            return _checked({key: _text(each) for key, each in value.items()})
        return parse_labels([_text(value)])
    if kind is list:
        return [_text(each) for each in (value if isinstance(value, list) else [value])]
    if kind is bool:
        return parse_boolean(_text(value))
    return folder / _text(value) if kind is Path else _text(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise WrongType("text", value)
    if not value.isprintable():
        raise BadValue("it has a line break or a control character", "Write it on one line.")
    return str(value)


def _checked(labels: dict[str, str]) -> dict[str, str]:
    return {check_key(str(key)): _text(value) for key, value in labels.items()}
