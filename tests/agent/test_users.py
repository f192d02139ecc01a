"""Who a job runs as, what it inherits, and what it can't reach."""

import os
import pwd
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from rich.pretty import pretty_repr

from reconciler.agent.settings import AgentSettings
from reconciler.agent.users import can_keep_projects_apart, user_for
from tests.agent.node import as_root, order
from tests.support.cli import eventually, need

NOBODY, DAEMON = (pwd.getpwnam(name) for name in ("nobody", "daemon"))
SHARED = {"run_as": "daemon", "shares_user": True}


def test_the_local_back_end_ignores_run_as_and_passes_its_environment_on(node, monkeypatch):
    monkeypatch.setenv("CLOUD_KEY", "mine")
    assert node.run("id -u; echo $CLOUD_KEY", run_as="no-such-user")[1] == f"{os.geteuid()}\nmine\n"


def test_an_agents_job_inherits_only_what_is_listed(node, monkeypatch):
    for name in ("CLOUD_KEY", "RECONCILER_TOKEN", "NCCL_DEBUG", "TZ"):
        monkeypatch.setenv(name, "set")
    node.allow(pass_env=("NCCL_DEBUG",))
    assert sorted(line for line in node.run(("env",))[1].split() if line.endswith("=set")) == [
        "NCCL_DEBUG=set",
        "TZ=set",
    ]


def test_a_secret_reaches_the_job_and_no_file_or_repr(node):
    node.allow()
    secret = os.urandom(8).hex()
    options = {"asks": {"secrets": {"KEY": "key"}}, "secrets": {"KEY": secret}}
    assert (
        node.run("echo $KEY | tr a-f A-F | sed 's/./&-/'", **options)[1]
        == f"{secret[0]}-{secret[1:]}\n".upper()
    )
    assert not [
        path for path in node.root.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]
    assert "KEY" in repr(node.assignment)
    assert secret not in repr(node.assignment) + pretty_repr(node.assignment)


def test_a_missing_secret_is_a_refusal(node):
    end, log = node.run("echo ran", asks={"secrets": {"A": "there", "B": "absent"}}, secrets={"A": "value"})
    assert (end.state, log) == ("refused", "")
    assert "`reconciler secret set p/absent`" in end.message


def test_an_agent_that_is_not_root_refuses_another_user(node, monkeypatch):
    node.allow(allow_root=True)
    monkeypatch.setattr(os, "geteuid", lambda: DAEMON.pw_uid)
    for other in ("nobody", "root"):
        assert "an agent that runs as daemon can't change user" in node.run("true", run_as=other)[0].message
    assert node.run("true", run_as="daemon")[0].exit_code == 0


@as_root
@pytest.mark.parametrize(
    ("settings", "run_as", "user"),
    [
        ({}, "", "nobody"),
        ({"allow_root": True}, "", "nobody"),
        ({"default_user": "daemon"}, "", "daemon"),
        ({}, "daemon", "daemon"),
        ({"allow_root": True}, "root", "root"),
    ],
)
def test_a_root_agent_changes_user_and_groups(node, settings, run_as, user):
    node.allow(**settings)
    entry = pwd.getpwnam(user)
    groups = os.getgrouplist(user, entry.pw_gid)
    if not run_as and can_keep_projects_apart():
        groups.insert(0, user_for("p", "", AgentSettings()).gid)
    log = node.run("id -ru; id -u; id -G; test -w ~ && echo $USER >/dev/stdout", run_as=run_as)[1]
    assert log == f"{entry.pw_uid}\n{entry.pw_uid}\n{' '.join(map(str, groups))}\n{user}\n"


@as_root
@pytest.mark.parametrize(
    ("settings", "run_as", "cause"),
    [
        ({}, "root", "doesn't allow jobs to run as root"),
        ({"default_user": "root", "allow_root": True}, "", "only runAs may ask"),
        ({}, "no-such-user", "no user 'no-such-user'"),
    ],
)
def test_a_root_agent_refuses(node, settings, run_as, cause):
    node.allow(**settings)
    end, log = node.run("echo ran", run_as=run_as)
    assert (end.state, cause in end.message, log) == ("refused", True, "")


@as_root
@pytest.mark.parametrize(
    ("program", "code", "cause"), [("missing", 127, "No such"), ("private", 126, "denied")]
)
def test_a_closed_folder_on_the_path_is_blamed_only_for_its_own_programs(
    node, monkeypatch, program, code, cause
):
    with TemporaryDirectory() as folder:  # the job's private view would hide one beside the agent's
        Path(folder, "private").touch(mode=0o755)
        monkeypatch.setenv("PATH", f"{folder}:/usr/bin:/bin")
        node.allow()
        end, _ = node.run((program,))
    assert (end.exit_code, cause in end.message) == (code, True)


@as_root
def test_absolute_paths_work_below_a_folder_that_the_user_cannot_traverse(node):
    node.root.chmod(0o700)
    node.allow()
    end, log = node.run('echo kept >"$PWD/file"; cat "$(pwd -P)/file"')
    if "can't mount" in log:
        pytest.skip("root may not mount here")
    assert (end.exit_code, log, (node.root / "work/p/a.1/file").read_text()) == (0, "kept\n", "kept\n")
    assert str(node.root) not in Path("/proc/self/mounts").read_text()


@as_root
def test_relative_paths_work_there_even_where_root_may_not_mount(node, monkeypatch):
    need("setpriv", shutil.which("setpriv"))
    python = node.root / "python"
    python.write_text(f'#!/bin/sh\nexec setpriv --bounding-set=-sys_admin {sys.executable} "$@"')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    node.allow()
    end, log = node.run("echo kept >file; cat file")
    assert (end.exit_code, log.endswith("only relative paths work\nkept\n")) == (0, True)


@as_root
def test_a_job_reaches_no_status_log_or_folder_of_another(open_node):
    node = open_node
    node.allow()
    node.run("echo private | tee file", job="p/other", run_as="daemon")
    node.serial += 1
    tries = [
        f"cat {node.folder}/logs/1/1/0/0.log",
        "cat ../other.1/file",
        f"touch {node.folder}/runs/2.0/end.json",
        "mv ../a.1 ../moved",
        "kill -0 $PPID",
    ]
    assert (node.folder / "logs/1/1/0/0.log").exists()
    node.assign(order("".join(f"{each} 2>&- && echo '{each}';" for each in tries) + f"ls {node.root}", 2))
    assert (node.end().exit_code, node.log(2)) == (0, "node\nwork\n")


@as_root
@pytest.mark.parametrize(
    ("above", "p", "q"),
    [
        (0o755, {}, {}),
        (0o700, {}, {}),
        (0o755, {}, {"run_as": "nobody"}),
        (0o755, SHARED, SHARED),
        (0o755, {"run_as": "daemon"}, SHARED),  # p had the user to itself when its job started
        (0o755, SHARED, {"run_as": "daemon"}),
    ],
)
def test_projects_that_share_a_user_cannot_read_each_others_secrets_or_files(open_node, above, p, q):
    need("", can_keep_projects_apart(), "root may not mount here")
    node = open_node
    node.root.chmod(above)
    node.allow()
    secret = {"asks": {"secrets": {"KEY": "key"}}, "secrets": {"KEY": "hunter2"}}
    holder = order("echo $KEY >file; echo $$; exec sleep 600", 1, job="p/holder", **secret, **p)
    node.assign(holder)
    pid = eventually(lambda: node.log(1).strip())
    places = [f"{node.root}/work/p/holder.1/file", f"/proc/{pid}/environ", f"/proc/{pid}/cwd/file"]
    places += [f"/proc/$PPID/root{places[0]}", "../../p/holder.1/file"]
    tries = "".join(f"grep -qs hunter2 {each} && echo {at};" for at, each in enumerate(places)) + "echo end"
    node.assign(holder, order(tries, 2, job="q/other", **q), order(tries, 3, job="p/mate", **p))
    eventually(lambda: all(node.log(serial).endswith("end\n") for serial in (2, 3)))
    assert node.log(2) == "end\n"
    assert {"1", "2"} <= set(node.log(3).split())
    assert "projects" in node.agent.report().enforces


@as_root
def test_a_new_user_gets_the_folder_and_nothing_that_it_links_to(open_node):
    node = open_node
    node.allow()
    outside = node.root / "outside"
    (outside / "inner").mkdir(parents=True, mode=0o755)
    (outside / "file").touch()
    os.chown(outside / "file", NOBODY.pw_uid, -1)
    (outside / "roots").touch()
    node.run(
        f"mkdir d; echo saved >d/checkpoint; chmod -R go= d; ln -s {outside} link; ln -s {outside}/file f"
    )
    (node.root / "work/p/a.1/hard").hardlink_to(outside / "roots")
    assert node.run("echo more >>d/checkpoint; cat d/checkpoint", run_as="daemon")[1] == "saved\nmore\n"
    owners = [(outside / name).stat().st_uid for name in ("", "inner", "roots", "file")]
    assert owners == [0, 0, 0, NOBODY.pw_uid]
    outside.chmod(0o700)
    end, log = node.run("ls", asks={"workdir": "link/inner"}, run_as="daemon")
    assert (end.exit_code, "can't enter the working folder" in log) == (126, True)
