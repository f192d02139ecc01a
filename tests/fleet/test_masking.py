"""Secrets that jobs and hooks print, by every way of reading them."""

from contextlib import closing

import pytest

from tests.support.cli import doc, job
from tests.support.dashboard import client_of
from tests.support.fleet import LiveFleet

KEY, REPLACEMENT, THEIRS = "first-line-of-key\nsecond-line-of-key", "replacement-value", "team-b-value"
SHOWN = f"{'*' * 17}\n{'*' * 18}\n"


def set_secret(lab, name, value):
    (lab.top / "value").write_text(value)
    lab.run("secret", "set", name, "--from-file", lab.top / "value")


@pytest.mark.parametrize("backend", ["agents", "local"])
def test_a_secret_is_masked_even_after_it_is_changed_and_deleted(tmp_path, backend):
    with closing(LiveFleet(tmp_path)) as fleet:
        in_halves = f"printf 'ready first-li'; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo ne-of-key"
        command = f'echo "$KEY"; {in_halves}; echo {THEIRS}'
        fleet.write("jobs", job("a", command=command, secrets={"KEY": "key"}))
        set_secret(fleet, "team-a/key", KEY)
        fleet.access.set_secret("team-b", "key", THEIRS)
        if backend == "local":
            fleet.write("machines", doc("SimulatedNode", "gpu", count=2, gpus=2))
            fleet.serve(fleet.repo, "--local")
        else:
            fleet.serve(fleet.repo), fleet.agent("gpu-0")
        whole = f"{SHOWN}ready {'*' * 17}\n{THEIRS}\n"  # or a job could test guesses at another project's
        with fleet.start("logs", "a", "-f") as following:
            try:
                begun = following.stdout.read(len(f"{SHOWN}ready "))
                (tmp_path / "go").touch()
                assert begun + following.stdout.read() == f"{whole}team-a/a: attempt 1 succeeded\n"
            finally:
                following.kill()

        set_secret(fleet, "team-a/key", REPLACEMENT)
        fleet.run("secret", "delete", "team-a/key")
        assert b"line-of-key" not in fleet.access.path.read_bytes()
        assert fleet.run("logs", "a").stdout == whole
        with client_of(fleet, fleet.token("read")) as dashboard:
            piece = dashboard.get("/jobs/team-a/a/output", params={"offset": 7})
        assert (piece.text, piece.headers["Next-Offset"]) == (whole[7:], str(len(whole)))


def test_a_failed_hooks_output_is_masked_before_it_is_stored(lab):
    set_secret(lab, "team-b/key", THEIRS)
    policy = doc(
        "GpuPolicy", "shared", schedule="share", hooks={"setup": ["sh", "-c", f"cat {lab.top}/value; exit 3"]}
    )
    lab.write("pools", policy, doc("NodePool", "main", nodes=["gpu-0"], gpuPolicy="shared"))
    applied = lab.run("apply", "--yes", status=1)
    for said in (applied.stdout + applied.stderr, lab.run("explain", "gpu-0").stdout):
        assert "*" * len(THEIRS) in said
        assert THEIRS not in said
    assert not [each for each in lab.state.glob("state.db*") if THEIRS.encode() in each.read_bytes()]
