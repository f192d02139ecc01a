"""A Job document from `submit`'s flags, and the loader's diagnostics about it in terms of those flags."""

import dataclasses
import re
import uuid
from collections.abc import Sequence
from typing import Any

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.model.notifications import is_address
from reconciler.repo.documents.fields import check_name
from reconciler.repo.reading.source_file import SourceDocument
from reconciler.repo.writing.yaml_text import DocumentData, as_number, document

_FIELD_PREFIX = re.compile(r"^spec[.\w\[\]-]*(?::| (?=is ))\s?")
_REWORDINGS = {
    "gpuMemory: ": "--gpu-memory ",
    "gpuMemory": "--gpu-memory",
    "gpuCompute": "--gpu-compute",
    "migProfile": "--mig-profile",
    "Remove gpus": "Remove --gpus",
    "Remove cron, or restart: always": "Remove --cron, or --restart always",
    "raise replicas": "raise --replicas",
    "remove the field": "leave out the flag",
    "Write NAME: value.": "Write -e NAME=value.",
}


def _flag(flag: str, path: str, convert: Any = str, default: Any = None, *, kw_only: bool = False) -> Any:
    """A field of JobFlags: its flag, its dotted path in the spec, and the function that writes its value there."""
    metadata = {"flag": flag, "path": tuple(path.split(".")), "convert": convert}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def _command(words: Sequence[str]) -> object:
    is_script = len(words) == 1 and len(words[0].split()) > 1
    return words[0] if is_script else list(words)


def _variables(pairs: Sequence[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise BadValue(f"{pair!r} has no value", f"Write -e {pair}=VALUE.")
        if name in variables:
            raise BadValue(f"{name} is given twice", "Remove one.")
        variables[name] = value
    return variables


def _secrets(pairs: Sequence[str]) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise BadValue(f"{bad[0]!r} doesn't name a variable and a secret", "Write it like HF_TOKEN=hf.")
    return _variables(pairs)


def _matrix(axes: Sequence[str]) -> dict[str, list[str]]:
    if bad := [axis for axis in axes if not axis.partition("=")[2]]:
        raise BadValue(f"{bad[0]!r} has no values", "Write it like LR=0.1,0.01, once for each variable.")
    split = {name: re.split(r"(?<!\\),", values) for name, values in _variables(axes).items()}
    return {name: [each.replace("\\,", ",") for each in values] for name, values in split.items()}


def _notify(texts: Sequence[str]) -> list[object]:
    """Each is SECRET or SECRET:EVENT,EVENT. An address is left whole, for the loader to refuse."""
    entries: list[object] = []
    for text in texts:
        secret, colon, events = text.partition(":")
        has_events = colon and not is_address(text)
        entries.append({"secret": secret, "events": events.split(",")} if has_events else text)
    return entries


def _when_ended(names: Sequence[str]) -> list[object]:
    return [{"job": name, "when": "ended"} for name in names]


def _one_or_list(texts: Sequence[str]) -> object:
    return texts[0] if len(texts) == 1 else list(texts)


@dataclasses.dataclass(frozen=True)
class JobFlags:
    """The flags of `submit` and `run`, as typed, in the order of a Job's fields. The loader checks their values."""

    name: str = _flag("NAME", "name", check_name, dataclasses.MISSING)
    project: str = _flag("-p/--project", "project", check_name, dataclasses.MISSING)
    image: str | None = _flag("-i/--image", "image", kw_only=True)
    command: Sequence[str] = _flag("the command", "command", _command, ())
    env: Sequence[str] = _flag("-e/--env", "env", _variables, ())
    secrets: Sequence[str] = _flag("--secret", "secrets", _secrets, (), kw_only=True)
    workdir: str | None = _flag("--workdir", "workdir")
    ports: Sequence[str] = _flag("--port", "ports", list, (), kw_only=True)
    gpus: str | None = _flag("-g/--gpus", "resources.gpus", as_number)
    gpu_memory: str | None = _flag("--gpu-memory", "resources.gpuMemory")
    gpu_compute: str | None = _flag("--gpu-compute", "resources.gpuCompute")
    mig_profile: str | None = _flag("--mig-profile", "resources.migProfile")
    cpu: str | None = _flag("--cpu", "resources.cpu", as_number)
    memory: str | None = _flag("--memory", "resources.memory")
    replicas: str | None = _flag("--replicas", "replicas", as_number)
    matrix: Sequence[str] = _flag("--matrix", "matrix", _matrix, (), kw_only=True)
    max_parallel: str | None = _flag("--max-parallel", "maxParallel", as_number, kw_only=True)
    constraints: Sequence[str] = _flag("--constraints", "constraints", list, ())
    match_labels: Sequence[str] = _flag("--match-labels", "matchLabels", _one_or_list, ())
    tolerations: Sequence[str] = _flag("--tolerate", "tolerations", list, ())
    priority: str | None = _flag("--priority", "priority", as_number)
    preemptible: bool = _flag("--no-preemptible", "preemptible", lambda yes: None if yes else False, True)
    restart: str | None = _flag("--restart", "restart")
    timeout: str | None = _flag("--timeout", "timeout")
    checkpoint_every: str | None = _flag("--checkpoint-every", "checkpointEvery")
    after: Sequence[str] = _flag("--after", "after", list, (), kw_only=True)
    after_ended: Sequence[str] = _flag("--after", "after", _when_ended, (), kw_only=True)
    cron: str | None = _flag("--cron", "cron", kw_only=True)
    notify: Sequence[str] = _flag("--notify", "notify", _notify, ())

    @property
    def id(self) -> str:
        return f"{self.project}/{self.name}"

    def document(self, uid: str = "") -> DocumentData:
        """By default with a fresh uid, so that it isn't taken for a removed job of the same name that has come back."""
        spec: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is None:
                continue
            try:
                _check_utf8(value if isinstance(value, list | tuple) else [str(value)])
                value = field.metadata["convert"](value)
            except BadValue as error:
                raise ReconcilerError(f"{field.metadata['flag']}: {error.message}", error.hint) from error
            *parent, key = field.metadata["path"]
            section = spec.setdefault(parent[0], {}) if parent else spec
            section[key] = section[key] + value if key in section else value  # two flags may fill one list
        metadata = {"name": spec.pop("name"), "uid": uid or str(uuid.uuid4())}
        return document("Job", self.name, spec) | {"metadata": metadata}


def _check_utf8(texts: Sequence[str]) -> None:
    """Python hands on the bytes of an argument that isn't UTF-8 as lone surrogates."""
    for text in texts:
        if re.search("[\ud800-\udfff]", text):
            raise BadValue(f"{text!a} is not UTF-8", "Pass it as UTF-8 text.")


def in_terms_of_flags(diagnostic: Diagnostic, written: SourceDocument) -> tuple[str, str]:
    """The message and the hint."""
    if diagnostic.message.startswith("spec.command is required"):
        return "there is no command", "Put it last, after --, like `-- python train.py`."
    flag = _flag_at(diagnostic.line, written)
    message, hint = _FIELD_PREFIX.sub("", diagnostic.message), diagnostic.hint
    for field, wording in _REWORDINGS.items():
        hint = hint.replace(field, wording)
        if "'" not in message:  # quotes hold the user's text
            message = message.replace(field, wording)
    if not flag or message.startswith(flag):
        return message, hint
    return f"{flag}{'' if message.startswith('is ') else ':'} {message}", hint


def refuse_flags(errors: Sequence[Diagnostic], written: SourceDocument) -> None:
    reworded = [in_terms_of_flags(each, written) for each in errors]
    if len(errors) == 1:
        raise ReconcilerError(*reworded[0])
    if errors:
        lines = (f"{message}. {hint}".strip() for message, hint in reworded)
        raise ReconcilerError("\n  ".join((f"the job has {len(errors)} errors", *lines)))


def _flag_at(line: int, written: SourceDocument) -> str:
    """The flag that wrote this line of the document, or empty."""
    starts: dict[int, str] = {}
    for field in dataclasses.fields(JobFlags):
        path, flag = field.metadata["path"], field.metadata["flag"]
        offset = written.offset(("spec", *path), at_key=True)
        if written.file.text.startswith(f"{path[-1]}:", offset):
            starts[written.file.position(offset)[0]] = flag
    resources = written.offset(("spec", "resources"), at_key=True)
    starts.setdefault(written.file.position(resources)[0], "")
    return starts.get(max((start for start in starts if start <= line), default=0), "")
