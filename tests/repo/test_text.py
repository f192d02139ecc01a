"""YAML means what was typed, or the error names the cause."""

import pytest

from reconciler.repo import limits
from tests.repo.helpers import doc, found, job, only, pool

TRAPS = ["1.10", "010", "on", "no", "true", "12:30", "null", "~", "1e3", "0x1F", "2024-01-02", "1_000", "="]


def constraints(loaded):
    return [str(each) for each in loaded.require().jobs["team/j"].terms.constraints]


@pytest.mark.parametrize("text", TRAPS)
def test_text_stays_text(repo, text):
    spec = ("project: team", f"command: [echo, {text}]", f"env: {{A: {text}}}", f"matchLabels: {{k: {text}}}")
    desired = repo(job=doc("Job", "j", *spec), pool=pool("labels:", f"  k: {text}")).require()
    loaded = desired.jobs["team/j"]
    assert (loaded.launch.command, loaded.launch.env) == (("echo", text), {"A": text})
    assert desired.pools["main"].labels == {"k": text}
    assert loaded.terms.constraints[0].values == (text,)


def test_null_leaves_a_field_at_its_default(repo):
    nulls = job("timeout: null", "image: ~", "env:", "resources: {gpus: null}", "priority:")
    assert repo(job=nulls).require() == repo(job=job()).require()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("[zone in (a,b)]", ["zone in (a,b)"]),
        ("[x=1, zone notin (a, b, c), y]", ["x=1", "y", "zone notin (a,b,c)"]),
        ("[a=(1,2),b in (3,4)]", ["a in (1,2)", "b in (3,4)"]),
        ("zone in (a,b), !maintenance", ["!maintenance", "zone in (a,b)"]),
        ('["!maintenance"]', ["!maintenance"]),
    ],
)
def test_unquoted_selectors_keep_their_meaning(repo, typed, meant):
    assert constraints(repo(job=job(f"constraints: {typed}"))) == meant


@pytest.mark.parametrize(
    ("lines", "line", "fix"),
    [
        (["constraints: !maintenance"], 6, '"!maintenance"'),
        (["constraints: [!maintenance]"], 6, '"!maintenance"'),
        (["constraints: [!maintenance, a]"], 6, '"!maintenance"'),
        (["constraints: ! maintenance"], 6, '"! maintenance"'),
        (["constraints:", "  - a=b", "  - !maintenance"], 8, '"!maintenance"'),
        (["constraints: !example.org/busy"], 6, '"!example.org/busy"'),
        (["env: {A: !!python/object/apply:os.system [x]}"], 6, "Quote it"),
        (["env: {GPUS: 0,1}"], 6, "comma"),
        (["env: {A:1}"], 6, "space"),
        (["env: {FILES: *.py}"], 6, '"*.py"'),
        (["env: {WHO: @home}"], 6, '"@home"'),
        (["env: {A: &b}"], 6, '"&b"'),
    ],
)
def test_what_yaml_would_misread_says_to_quote_it(repo, lines, line, fix):
    problem = only(repo(job=job(*lines)))
    assert (problem.code, problem.line) == ("needs-quotes", line)
    assert fix in problem.hint


def test_a_duplicate_key_is_reported_at_the_second(repo):
    problem = only(repo(job=job("priority: 1", "priority: 2")))
    assert (problem.code, problem.line, problem.column) == ("duplicate-key", 7, 3)
    assert problem.source == "  priority: 2"


def test_anchors_and_merge_keys(repo):
    text = job("matchLabels: &m {a: 1, b: 2}", "env:", "  b: own", "  <<: [{a: first}, *m]")
    assert repo(job=text).require().jobs["team/j"].launch.env == {"a": "first", "b": "own"}


def test_an_error_in_a_merged_map_is_at_its_line(repo):
    assert found(repo(job=job("resources:", "  <<:", "    cpu: lots"))) == [("bad-value", 8)]


CLEAN = "# 训练 تدريب 🚀\n" + doc(
    "Job", "j", "project: team", "priority: 2", "command: |", "  echo é", "  ls"
)
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "joined files": "# one\n\ufeff" + CLEAN,
    "latin-1 comment": "# café\n".encode("latin-1") + CLEAN.encode(),
    "empty documents": f"---\n---\n# nothing\n{CLEAN}...\n---\n",
    "directive": "%YAML 1.2\n" + CLEAN,
    "quoted number": CLEAN.replace("priority: 2", 'priority: "2"'),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(repo, form):
    assert repo(job=SAVED[form]).require() == repo(job=CLEAN).require()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_positions_count_characters_and_lines_as_an_editor_does(repo, encoding):
    text = CLEAN + job("env: {A: 🚀é, B: [x]}", name="k")
    problem = only(repo(job=text.replace("\n", "\r\n").encode(encoding)))
    assert (problem.line, problem.column) == (17, 16)


@pytest.mark.parametrize(
    ("text", "code", "line"),
    [
        (job("env:\n\tA: b"), "tab", 7),
        (job("env:\n    A: b\n\tB: c"), "tab", 8),
        (job("run: 1\n<<<<<<< HEAD\n  run: 2\n=======\n  run: 3\n>>>>>>> other"), "merge-conflict", 7),
        (job("replicas: {{ .Values.replicas }}"), "template", 6),
        ("{{- if .Values.on }}\n" + job() + "{{- end }}\n", "template", 1),
        ("apiVersion: apps/v1\nkind: Deployment\n", "not-ours", 1),
        ("name: CI\non: push\n", "not-ours", 1),
        ("- hosts: all\n", "not-ours", 1),
        (job().replace("/v1", "/v2"), "api-version", 2),
        (job("env: {A: café}").encode("latin-1"), "encoding", 6),
        (b"\x89PNG\r\n\x1a\n\0\0", "encoding", 2),
        (job('env: {A: "open}'), "syntax", 6),
        (job("ports: [a, b"), "syntax", 6),
        (f"```yaml\n{job()}```\n", "syntax", 1),
        (job("run:\u00a01"), "syntax", 6),
        (job("'[key]': 1"), "unknown-field", 6),
        (job("env: *elsewhere"), "syntax", 6),
        (job("env: &loop {A: *loop}"), "syntax", 6),
    ],
)
def test_the_cause_is_named(repo, text, code, line):
    assert found(repo(job=text)) == [(code, line)]


def test_a_kind_in_the_wrong_case_is_one_error(repo):
    assert only(repo(cluster=doc("cluster", "lab"))).hint == "Did you mean 'Cluster'?"


def test_reading_goes_on_after_a_syntax_error(repo):
    text = job("env: a: b", name="a") + job("env: @", name="b") + job("run: x", name="c") + job(name="d")
    loaded = repo(job=text)
    assert found(loaded) == [("syntax", 6), ("needs-quotes", 14), ("bad-value", 22)]
    assert loaded.inventory.jobs["team/d"].document.file_and_line == "job.yaml:26"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 50))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
RUNAWAYS = {
    "aliases": BOMB,
    "aliases of long text": f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]",
    "document": "a: [" + "x," * 1_000_000 + "]",
    "nesting": "a: " + "[" * 200_000,
    "nesting by aliases": TOWER,
    "matrix": job("matrix:", *(f"  V{n}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]" for n in range(30))),
    "matrix of long text": job(
        f"env: {{A: {'x' * 100_000}}}",
        "matrix:",
        *(f"  V{n}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]" for n in range(4)),
    ),
    "nodes": doc("SimulatedNode", "n", "count: 1000000000"),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_limits(repo, name):
    problem = only(repo(big=RUNAWAYS[name]))
    assert (problem.code, problem.file) == ("limit", "big.yaml")


def test_file_size_limit(repo):
    problem = only(repo(big=b"#" * (limits.FILE_BYTES + 1)))
    assert (problem.code, problem.file) == ("limit", "big.yaml")
