import json
import re

import pytest
import yaml
from jsonschema import Draft7Validator

from reconciler.repo.schemas import write_schemas
from tests.repo.helpers import EXAMPLE, PROJECT_ROOT, doc, job, pool

SCHEMAS = PROJECT_ROOT / "schemas"


def errors(schema, text):
    validator = Draft7Validator(json.loads(schema.read_text()))
    return [error.message for each in yaml.safe_load_all(text) for error in validator.iter_errors(each)]


def test_schemas_are_current(tmp_path):
    written = {path.name: path.read_text() for path in write_schemas(tmp_path)}
    committed = {path.name: path.read_text() for path in SCHEMAS.iterdir()}
    assert written == committed, "run: reconciler schema"
    for text in written.values():
        Draft7Validator.check_schema(json.loads(text))


@pytest.mark.parametrize("path", sorted(EXAMPLE.rglob("*.yaml")), ids=lambda path: path.name)
def test_the_example_passes_the_schema_that_it_names(path):
    text = path.read_text()
    assert errors(path.parent / re.search(r"\$schema=(\S+)", text)[1], text) == []
    assert errors(SCHEMAS / "reconciler.json", text) == []


@pytest.mark.parametrize(
    "text",
    [
        job("env: {EPOCHS: 3, A: true, B: null}", "image: null", "timeout: null", "replicas: '2'", name="7"),
        job(
            "constraints: a", "matchLabels: {b: 1}", "tolerations: [a, {key: b, value: true}]", "suspend: no"
        ),
        job(
            "resources: {gpuMemory: 46%, gpuCompute: 30, cpu: 0.5}", "matrix: {A: [0.1, x]}", "gracePeriod: 0"
        ),
        pool("labels: {spot: true}", "taints: [a:NoSchedule]", "rollout: {maxUnavailable: 25%}", name="b"),
        doc("Project", "p", "quota: {default: 0.5}", "limit: 8"),
        doc("Node", "main-1"),
        doc("Job", "j", "project: team", "image: app:1", "mounts: [{source: /a, target: /b, readOnly: yes}]"),
        doc("LabelSchema", "s", "keys: {a: , b: {deprecated: true, schema: {enum: [1]}}}"),
    ],
)
def test_what_loads_passes(repo, text):
    assert repo(x=text).desired is not None
    assert errors(SCHEMAS / "reconciler.json", text) == []


@pytest.mark.parametrize(
    "text",
    [
        doc("Project", "p", "qouta: 1"),
        job("resources: {gpu: 1}"),
        job("mounts: [{source: /a}]"),
        job("restart: sometimes"),
        job("replicas: 1.5"),
        job() + "status: {}\n",
        doc("Job", "j", "project: team"),
        pool("taints: [{key: a, efect: NoSchedule}]"),
    ],
)
def test_mistakes_fail(text):
    assert errors(SCHEMAS / "reconciler.json", text)
    assert errors(SCHEMAS / f"{yaml.safe_load(text)['kind'].lower()}.json", text)


def test_every_field_is_described():
    definitions = json.loads((SCHEMAS / "reconciler.json").read_text())["definitions"]
    fields = [(name, field) for each in definitions.values() for name, field in each["properties"].items()]
    assert [name for name, field in fields if not field.get("description")] == []
