"""LabelSchemas, held against pools, nodes and constraints."""

import pytest

from tests.repo.helpers import doc, found, job, only, pool


def schema(*keys, top="unknownKeys: error", name="s"):
    return doc("LabelSchema", name, top, "keys:", *(f"  {key}" for key in keys))


GPU_TYPE = schema("gpu-type: {description: GPU family, schema: {enum: [a100, h100]}}")
USES = {
    "pool": lambda key, value: {"pool": pool(f"labels: {{{key}: {value}}}")},
    "cluster": lambda key, value: {"cluster": doc("Cluster", "lab", f"labels: {{{key}: {value}}}")},
    "node": lambda key, value: {"x": doc("Node", "main-1", f"labels: {{{key}: {value}}}")},
    "machine": lambda key, value: {"x": doc("SimulatedNode", "m", f"labels: {{{key}: {value}}}")},
    "selector": lambda key, value: {"x": doc("NodePool", "b", f"selector: {key}={value}")},
    "constraints": lambda key, value: {"x": job(f"constraints: [{key} notin (h100,{value})]")},
    "matchLabels": lambda key, value: {"x": job(f"matchLabels: {{{key}: {value}}}")},
    "requiredLabels": lambda key, value: {"x": job(f"requiredLabels: [{key}={value}]")},
    "defaults": lambda key, value: {
        "cluster": doc("Cluster", "lab", f"jobDefaults: {{constraints: {key}={value}}}")
    },
}


@pytest.mark.parametrize("use", USES)
def test_typos_are_caught_wherever_a_label_is_used(repo, use):
    value = only(repo(schema=GPU_TYPE, **USES[use]("gpu-type", "a10O")))
    assert (value.code, value.line, value.hint) == ("bad-label-value", 6, "Did you mean 'a100'?")
    assert "GPU family" in value.message
    key = only(repo(schema=GPU_TYPE, **USES[use]("gpu-typ", "a100")))
    assert (key.code, key.line, key.hint) == ("unknown-label", 6, "Did you mean 'gpu-type'?")


@pytest.mark.parametrize(
    ("declared", "good", "bad"),
    [
        ("{type: integer, schema: {minimum: 1}}", "010", "0"),
        ("{type: integer, schema: {enum: [1, 2]}}", "2", "2.0"),
        ("{type: number, schema: {multipleOf: 0.1}}", "0.3", "0.35"),
        ("{type: boolean}", "false", "no"),
        ("{type: boolean, schema: {const: true}}", "true", "false"),
        ("{type: quantity, unit: gbps, schema: {maximum: 100}}", "100000mbps", "1tbps"),
        ("{type: quantity, unit: gb, schema: {minimum: 1tb}}", "1000", "2gbps"),
        ("{type: version}", "12.10", "latest"),
        ("{schema: {enum: [1.10, on]}}", "1.10", "1.1"),
        ("{schema: {enum: [1.10, on]}}", "on", "true"),
        ("{schema: {anyOf: [{pattern: ^r}, {maxLength: 1}], not: {const: r0}}}", "r12", "r0"),
        ("{schema: {$ref: '#/$defs/a', $defs: {a: {minLength: 2}}}}", "ab", "a"),
    ],
)
def test_values(repo, declared, good, bad):
    assert found(repo(s=schema(f"k: {declared}"), pool=pool(f"labels: {{k: {good}}}"))) == []
    assert found(repo(s=schema(f"k: {declared}"), pool=pool(f"labels: {{k: {bad}}}"))) == [
        ("bad-label-value", 6)
    ]


@pytest.mark.parametrize(
    ("declared", "code"),
    [
        ("k: {schema: {enun: [a]}}", "bad-schema"),
        ("k: {schema: {minimum: 1}}", "bad-schema"),
        ("k: {schema: {type: text}}", "bad-schema"),
        ("k: {schema: {pattern: '('}}", "bad-schema"),
        ("k: {schema: [a]}", "bad-schema"),
        ("k: {schema: {$ref: other.json}}", "bad-schema"),
        ("k: {type: integer, schema: {enum: [a]}}", "bad-schema"),
        ("k: {unit: gb}", "no-effect"),
        ("k: {type: int}", "bad-value"),
        ("gpu-count: {type: string}", "bad-value"),
    ],
)
def test_a_bad_declaration_is_the_only_error(repo, declared, code):
    loaded = repo(s=schema(declared, "v: {type: version}"), job=job("constraints: [v gt 1.5]"))
    assert found(loaded) == [(code, 8)]


@pytest.mark.parametrize("reference", ["#", "#/nowhere"])
def test_a_reference_that_leads_nowhere(repo, reference):
    loaded = repo(s=schema(f"k: {{schema: {{$ref: '{reference}'}}}}"), pool=pool("labels: {k: a}"))
    assert "$ref" in only(loaded).message


@pytest.mark.parametrize(
    ("modes", "severities"),
    [
        ([], []),
        (["allow"], []),
        (["null"], ["warning"]),
        (["allow", "warn"], ["warning"]),
        (["error", "warn"], ["error"]),
    ],
)
def test_the_strictest_schema_wins(repo, modes, severities):
    schemas = "".join(schema(top=f"unknownKeys: {mode}", name=f"s{n}") for n, mode in enumerate(modes))
    loaded = repo(s=schemas, pool=pool("labels: {new: a}"))
    assert [each.severity for each in loaded.diagnostics] == severities


def test_detected_and_policy_labels_are_known_to_every_schema(repo):
    text = job("constraints: [cuda-version gt 12.4, gpu.schedule=default, arch]")
    assert found(repo(s=schema(), t=schema(top="keyPattern: ^x", name="t"), job=text)) == []


def test_naming_rule_deprecation_and_one_declaration(repo):
    first = schema("Old: {deprecated: use tier}", top="keyPattern: '^[a-z]+$'")
    loaded = repo(s=first, t=schema("Old:", name="t"), pool=pool("labels: {Old: a}"))
    assert found(loaded) == [("deprecated-label", 6), ("key-pattern", 8), ("duplicate-name", 8)]
    assert loaded.diagnostics[0].hint == "use tier"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, [("missing-label", 5)]),
        ({"pool": pool("labels: {k: a}"), "t": doc("NodePool", "template")}, []),
        ({"pool": pool("extends: t"), "t": doc("NodePool", "t", "labels: {k: a}")}, []),
        ({"pool": pool("extends: gone")}, [("dangling-reference", 6)]),
        ({"cluster": doc("Cluster", "lab", "labels: {k: a}")}, []),
        ({"n": doc("Node", "main-1", "labels: {k: a}")}, []),
        ({"n": doc("Node", "main-1", "labels: {k: a}") + doc("Node", "main-2")}, [("missing-label", 5)]),
        ({"pool": doc("NodePool", "main", "selector: k")}, []),
        ({"s": schema("k: {required: true, source: agent}")}, []),
    ],
)
def test_required(repo, files, expected):
    assert found(repo(**{"s": schema("k: {required: true}")} | files)) == expected
