import pytest

from reconciler.model.diagnostics import InvalidInput
from reconciler.model.errors import ReconcilerError
from reconciler.model.workload import Arrival
from reconciler.repo.workload import load_workload
from tests.repo.helpers import job

SPEC = '"spec": {"project": "team", "command": ["train"]}'
GOOD = f'{{"name": "a", "arrival": 0, {SPEC}}}'


@pytest.fixture
def play(tmp_path, repo):
    def read(text, encoding="utf-8"):
        (tmp_path / "w.jsonl").write_bytes(text.encode(encoding))
        return load_workload(tmp_path / "w.jsonl", repo().require())

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_workload_job_is_the_job_that_yaml_gives(play, repo, encoding):
    fields = (
        '"env": {"A": 1.10, "B": true}, "timeout": null, "constraints": "cuda-version gt 12.4", "project"'
    )
    first = f'{{"name": "j", "arrival": 9.5, "duration": 1e3, {SPEC}}}'.replace('"project"', fields)
    arrivals = play(f"{first}\r\n\r\n{GOOD}", encoding)
    same = repo(
        j=job("env: {A: 1.10, B: true}", "constraints: cuda-version gt 12.4") + job(name="a")
    ).require()
    assert arrivals == [Arrival(same.jobs["team/j"], 9.5, 1000), Arrival(same.jobs["team/a"], 0, None)]


def test_a_workload_job_can_checkpoint(play):
    (arrival,) = play(GOOD.replace('"project"', '"checkpointEvery": "30m", "project"'))
    assert arrival.job.terms.checkpoint_every == 1800


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (GOOD.replace('"a"', '"first"'), "duplicate-name"),
        (GOOD[:-1], "syntax"),
        ("[1]", "syntax"),
        ("[" * 100_000, "syntax"),
        (GOOD.replace('"arrival": 0', '"arrival": 0, "arrival": 1'), "syntax"),
        (GOOD.replace("train", "\\ud800"), "syntax"),
        (GOOD.replace('["train"]', "[" * 100 + "]" * 100), "syntax"),
        (GOOD.replace('"a"', "[" * 500 + "]" * 500), "bad-value"),
        (GOOD.replace('"a"', '"\\ud800"'), "bad-value"),
        (GOOD.replace('"arrival"', '"\\ud800"'), "unknown-field"),
        (GOOD.replace("arrival", "arival"), "unknown-field"),
        (GOOD.replace('"arrival": 0,', ""), "missing-field"),
        (GOOD.replace("0", "-1"), "bad-value"),
        (GOOD.replace("0", "NaN"), "bad-value"),
        (GOOD.replace("0", "true"), "bad-value"),
        (GOOD.replace("team", "taem"), "dangling-reference"),
        (GOOD.replace('["train"]', "[]"), "bad-value"),
    ],
    ids=range(17),
)
def test_errors_have_a_file_and_a_line(play, line, code):
    with pytest.raises(InvalidInput) as raised:
        play(GOOD.replace('"a"', '"first"') + f"\n\n{line}\n")
    (problem,) = raised.value.diagnostics
    assert (problem.code, problem.line, problem.file[-7:]) == (code, 3, "w.jsonl")


def test_lines_that_share_a_spec_keep_their_own_names_and_errors(play):
    first, second = play(GOOD + "\n" + GOOD.replace('"a"', '"b"'))
    assert (first.job.id, second.job.id, first.job.run_hash) == ("team/a", "team/b", second.job.run_hash)
    for old, new in (('["train"]', "[]"), ("team", "taem"), ('"project"', '"constraints": "=", "project"')):
        bad = GOOD.replace(old, new)
        with pytest.raises(InvalidInput) as raised:
            play(bad + "\n" + bad.replace('"a"', '"b"'))
        assert [each.line for each in raised.value.diagnostics] == [1, 2]


def test_null_and_the_text_null_are_different_specs(play):
    lines = (GOOD.replace('"project"', f'"workdir": {value}, "project"') for value in ("null", '"null"'))
    arrivals = play("\n".join(line.replace('"a"', f'"j{at}"') for at, line in enumerate(lines)))
    assert [each.job.launch.workdir for each in arrivals] == ["", "null"]


def test_a_missing_file(tmp_path, repo):
    with pytest.raises(ReconcilerError, match="can't read"):
        load_workload(tmp_path / "none", repo().require())
