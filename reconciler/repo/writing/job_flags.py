"""A Job document from `submit`'s flags, and the loader's complaints about it in terms of those flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from reconciler.model.diagnostics import Diagnostic
from reconciler.model.errors import BadValue, ReconcilerError
from reconciler.repo.documents.fields import check_name
from reconciler.repo.reading.source_file import FieldPath, SourceDocument
from reconciler.repo.writing.yaml_text import DocumentData, as_number, document, section

_COMMAND = "the command"
_FLAGS: dict[FieldPath, str] = {
    ("project",): "-p/--project",
    ("image",): "-i/--image",
    ("command",): _COMMAND,
    ("env",): "-e/--env",
    ("workdir",): "--workdir",
    ("resources", "gpus"): "-g/--gpus",
    ("resources", "gpuMemory"): "--gpu-memory",
    ("resources", "gpuCompute"): "--gpu-compute",
    ("resources", "migProfile"): "--mig-profile",
    ("resources", "cpu"): "--cpu",
    ("resources", "memory"): "--memory",
    ("replicas",): "--replicas",
    ("constraints",): "--constraints",
    ("matchLabels",): "--match-labels",
    ("tolerations",): "--tolerate",
    ("priority",): "--priority",
    ("preemptible",): "--no-preemptible",
    ("restart",): "--restart",
    ("timeout",): "--timeout",
    ("checkpointEvery",): "--checkpoint-every",
}
_FIELD_PREFIX = re.compile(r"^spec[.\w\[\]-]*(?::| (?=is ))\s?")
_REWORDINGS = {
    "gpuMemory: ": "--gpu-memory ",
    "gpuMemory": "--gpu-memory",
    "gpuCompute": "--gpu-compute",
    "migProfile": "--mig-profile",
    "Remove gpus": "Remove --gpus",
    "raise replicas": "raise --replicas",
    "remove the field": "leave out the flag",
    "Write NAME: value.": "Write -e NAME=value.",
}


@dataclass(frozen=True)
class JobFlags:
    """Values are the text that was typed, which is for the loader to judge."""

    name: str
    project: str
    command: Sequence[str] = ()
    image: str | None = None
    env: Sequence[str] = ()
    workdir: str | None = None
    gpus: str | None = None
    gpu_memory: str | None = None
    gpu_compute: str | None = None
    mig_profile: str | None = None
    cpu: str | None = None
    memory: str | None = None
    replicas: str | None = None
    constraints: Sequence[str] = ()
    match_labels: Sequence[str] = ()
    tolerations: Sequence[str] = ()
    priority: str | None = None
    preemptible: bool = True
    restart: str | None = None
    timeout: str | None = None
    checkpoint_every: str | None = None

    @property
    def id(self) -> str:
        return f"{self.project}/{self.name}"

    def document(self) -> DocumentData:
        for flag, name in (("NAME", self.name), (_FLAGS["project",], self.project)):
            try:
                check_name(name)
            except BadValue as error:
                raise ReconcilerError(f"{flag}: {error.message}", error.hint) from error
        is_script = len(self.command) == 1 and len(self.command[0].split()) > 1
        resources = {
            "gpus": as_number(self.gpus),
            "gpuMemory": self.gpu_memory,
            "gpuCompute": self.gpu_compute,
            "migProfile": self.mig_profile,
            "cpu": as_number(self.cpu),
            "memory": self.memory,
        }
        spec = {
            "project": self.project,
            "image": self.image,
            "command": self.command[0] if is_script else list(self.command),
            "env": self._variables(),
            "workdir": self.workdir,
            "resources": section(resources),
            "replicas": as_number(self.replicas),
            "constraints": list(self.constraints),
            "matchLabels": self.match_labels[0] if len(self.match_labels) == 1 else list(self.match_labels),
            "tolerations": list(self.tolerations),
            "priority": as_number(self.priority),
            "preemptible": None if self.preemptible else False,
            "restart": self.restart,
            "timeout": self.timeout,
            "checkpointEvery": self.checkpoint_every,
        }
        _check_encodable(spec)
        return document("Job", self.name, spec)

    def _variables(self) -> dict[str, str]:
        variables: dict[str, str] = {}
        for pair in self.env:
            name, equals, value = pair.partition("=")
            if not equals:
                raise ReconcilerError(f"{_FLAGS['env',]}: {pair!r} has no value", f"Write -e {pair}=VALUE.")
            if name in variables:
                raise ReconcilerError(f"{_FLAGS['env',]}: {name} is given twice", "Remove one.")
            variables[name] = value
        return variables


def _check_encodable(value: object, path: FieldPath = ()) -> None:
    """Python hands on the bytes of an argument that isn't UTF-8 as lone surrogates."""
    if isinstance(value, dict):
        for key, each in value.items():
            _check_encodable(
                [key, each] if path in _FLAGS else each, path if path in _FLAGS else (*path, key)
            )
    elif isinstance(value, list):
        for each in value:
            _check_encodable(each, path)
    elif isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise ReconcilerError(f"{_FLAGS[path]}: {value!a} is not UTF-8", "Pass it as UTF-8 text.")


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


def _flag_at(line: int, written: SourceDocument) -> str:
    """That of the field which the line belongs to; empty above the first."""
    starts = {}
    for path, flag in _FLAGS.items():
        offset = written.offset(("spec", *path), at_key=True)
        if written.file.text.startswith(f"{path[-1]}:", offset):
            starts[written.file.position(offset)[0]] = flag
    resources = written.offset(("spec", "resources"), at_key=True)
    starts.setdefault(written.file.position(resources)[0], "")
    return starts.get(max((start for start in starts if start <= line), default=0), "")
