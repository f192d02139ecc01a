"""Jobs under real Podman."""

import os
import pwd
import resource
import signal
import socket
import stat
import time
from pathlib import Path

import pytest

from reconciler.agent.sampling.host_use import ProcessTable
from reconciler.agent.supervisor import processes
from reconciler.model.jobs import Mount, Request
from tests.agent.node import as_root, order
from tests.support import commands
from tests.support.cli import eventually
from tests.support.podman import IMAGE, podman, private_podman

IN_IMAGE = {"image": IMAGE}
LOOP = "while :; do sleep 0.05; done"
UNTIL_GO = "echo up; while [ ! -e go ]; do sleep 0.05; done"


@pytest.fixture(scope="module", autouse=True)
def _podman():
    with private_podman():
        yield


def containers():
    return podman("ps", "--all", "--quiet").stdout.split()


def start(node, command, **options):
    node.assign(order(command, asks=IN_IMAGE, **options))
    node.until_logged("up")


def close_driver(node):
    (node.root / "work" / "p" / "a.1" / "go").touch()


def test_a_container_gets_its_variables_secrets_mounts_and_folder(node, tmp_path, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "leak")
    data = tmp_path / '-a,readonly=false:b "c"'
    data.mkdir()
    (data / "file").write_text("mounted\n")
    secrets = {"ONE": " #a='b' ", "MANY": "first\nsecond\n"}
    mounts = (Mount(str(data), "/-d,ro:e", read_only=True), Mount(str(data), "/out"))
    asks = IN_IMAGE | {"mounts": mounts, "secrets": dict.fromkeys(secrets, "name")}
    script = """
        cat '/-d,ro:e/file'; { true >'/-d,ro:e/file'; } 2>/dev/null || echo read-only
        echo "$PWD $A $NODE_RANK $MASTER_ADDR $PORT_HTTP $NVIDIA_VISIBLE_DEVICES ${OF_THE_HOST-clean}"
        printf %s "$ONE|$MANY" >/out/secrets; echo kept >checkpoint; exit 125
    """
    env = {"A": "1,2", "NVIDIA_VISIBLE_DEVICES": "all", "CONTAINERS_CONF": "/not/for/the/client"}
    end, log = node.run(script, asks=asks, env=env, secrets=secrets, ports=("http",))
    assert log == f"mounted\nread-only\n/job 1,2 0 127.0.0.1 {end.ports['http']} void clean\n"
    assert (end.state, end.exit_code, containers()) == ("exited", 125, [])
    assert (data / "secrets").read_text() == " #a='b' |first\nsecond\n"
    assert node.run("cat /job/checkpoint; pwd", asks=IN_IMAGE | {"workdir": "/bin"})[1] == "kept\n/bin\n"


def test_commands_and_variables_mean_what_they_do_outside(node):
    given = {"env": commands.ENV, "secrets": {"TOKEN": commands.SECRET}}
    assert node.run(commands.LIST, asks=IN_IMAGE, **given)[1] == commands.LIST_PRINTS
    end, log = node.run(commands.SCRIPT, asks=IN_IMAGE, **given)
    assert (end.exit_code, log) == (1, commands.SCRIPT_PRINTS)


def test_it_is_the_images_variable_that_is_extended(node, monkeypatch):
    monkeypatch.setenv("OF_THE_IMAGE", "node")
    assert (
        node.run("echo $OF_THE_IMAGE", asks=IN_IMAGE, env={"OF_THE_IMAGE": "job:$OF_THE_IMAGE"})[1]
        == "job:image\n"
    )


@as_root
def test_it_has_any_number_of_threads_locked_memory_and_infiniband(node, tmp_path, monkeypatch, request):
    device = tmp_path / "infiniband" / "uverbs0"
    (device.parent / "by-path").mkdir(parents=True)
    os.mknod(device, stat.S_IFCHR | 0o666, os.makedev(1, 3))  # another /dev/null
    monkeypatch.setattr("reconciler.agent.containers.INFINIBAND", device.parent)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, limit))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, limit[1]))
    start(
        node, f"true <{device} && cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>&-; {UNTIL_GO}"
    )
    assert node.log() == "max\nup\n"
    inside = min(processes.family([], [node.only_run().claim().token]))
    soft, hard = resource.prlimit(inside.pid, resource.RLIMIT_MEMLOCK)
    assert soft == hard and soft in (resource.RLIM_INFINITY, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1])


def test_with_no_command_the_image_runs_its_own_in_its_own_folder(node):
    assert node.run((), asks=IN_IMAGE)[1] == "own command in /bin\n"


def test_it_shares_the_network_of_the_node_and_shows_no_secret_on_a_command_line(node):
    secret = os.urandom(8).hex()
    asks = IN_IMAGE | {"secrets": {"S": "s"}}
    node.assign(order(UNTIL_GO, asks=asks, secrets={"S": secret}))
    node.until_logged("up")
    inside = processes.family([], [node.only_run().claim().token])
    ours = Path("/proc/self/ns/net").readlink()
    assert Path(f"/proc/{min(inside).pid}/ns/net").readlink() == ours
    for each in processes.family(node.only_run().roots()):
        assert secret not in Path(f"/proc/{each.pid}/cmdline").read_text()


@as_root
def test_a_root_agent_runs_it_unprivileged_and_within_its_limits(node):
    node.allow(container_runtime="podman")
    limits = (
        "cd /sys/fs/cgroup; cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us 2>&-"
    )
    script = f"id -u; echo $HOME; true >mine && cat /proc/self/status; {limits}"
    log = node.run(script, asks=IN_IMAGE, request=Request(cpu=500, memory=64 << 20), gpus=())[1]
    assert log.startswith(f"{pwd.getpwnam('nobody').pw_uid}\n/job\n")
    assert "CapBnd:\t0000000000000000" in log and "NoNewPrivs:\t1" in log
    assert f"\n{64 << 20}\n50000" in log


@pytest.mark.parametrize(("trap", "grace", "code"), [("echo saved; exit 0", 30, 0), ("", 0.2, 137)])
def test_a_stop_ends_the_container_before_the_end_is_reported(node, trap, grace, code):
    start(node, f"trap '{trap}' TERM; echo up; {LOOP}")
    token = node.only_run().claim().token
    node.assign(order("", grace=grace, stop=True))
    end = node.end()
    assert (end.exit_code, end.interrupted, containers(), processes.family([], [token])) == (
        code,
        True,
        [],
        [],
    )
    assert ("saved" in node.log()) == bool(trap)


@pytest.mark.parametrize("first_line", ["", "#!/bin/env sh\n"])
def test_a_program_below_a_shell_gets_its_grace_period(node, first_line):
    start(
        node,
        f"""{first_line}sh -c 'trap "sleep 0.3; echo saved; exit" TERM; echo up; {LOOP}'; echo went on""",
    )
    node.assign(order("", grace=30, stop=True))
    assert (node.end().exit_code, node.log().split()[-1]) == (143, "saved")


def test_a_deadline_stops_it(node):
    start(node, f"echo up; {LOOP}")
    node.assign(order("", deadline=time.time()))
    assert (node.end().timed_out, containers()) == (True, [])


def test_without_its_supervisor_it_runs_on_and_keeps_its_exit_code(node):
    start(node, f"{UNTIL_GO}; exit 3")
    node.kill_supervisor()
    close_driver(node)
    eventually(lambda: not podman("ps", "--quiet").stdout)
    assert node.status().state == "running"
    node.restart()
    node.sync()
    assert (node.end().state, node.end().exit_code, containers()) == ("exited", 3, [])


def test_without_its_supervisor_and_its_client_it_can_still_be_stopped(node):
    start(node, f"trap '' TERM; echo up; {LOOP}")
    client, _ = node.only_run().roots()[1]
    node.kill_supervisor()
    os.kill(client, signal.SIGKILL)
    assert (node.sync().replicas[0].state, len(containers())) == ("running", 1)
    node.assign(order("", grace=0.1, stop=True))
    assert (node.end().exit_code, node.end().interrupted, containers()) == (137, True, [])


def test_the_death_of_the_client_is_not_the_end_of_the_job(node):
    start(node, "echo up; while [ ! -e go ]; do echo $((n += 1)); sleep 0.05; done")
    os.kill(node.only_run().roots()[1][0], signal.SIGKILL)
    seen = len(node.log().split())
    eventually(lambda: len(node.log().split()) > seen + 5)
    close_driver(node)
    assert (node.end().state, node.end().exit_code) == ("exited", 0)


def test_after_a_reboot_it_has_vanished_and_is_removed(node):
    start(node, f"echo up; {LOOP}")
    run = node.only_run()
    node.kill_supervisor()
    podman("kill", *containers())
    node.edit_claim(run, boot="an earlier boot")
    node.restart()
    assert node.status().state == "vanished"
    node.sync()
    eventually(lambda: not containers())


def test_a_pull_holds_up_nothing_and_its_failure_is_a_refusal(node):
    with socket.create_server(("127.0.0.1", 0)) as registry:
        registry.settimeout(60)
        image = f"127.0.0.1:{registry.getsockname()[1]}/absent"
        node.assign(order("true", asks={"image": image}, timeout=0.001))  # which the pull doesn't use up
        with registry.accept()[0] as connection:
            assert node.sync().replicas[0].state == "running"
            connection.sendall(b"HTTP/1.1 404 Not Found\r\n\r\n")
            end = node.end()
        assert (end.state, end.message.startswith(f"can't pull {image}: Error")) == ("refused", True)
        node.assign(order("true", 2, asks={"image": image}))
        with registry.accept()[0]:
            node.assign(order("true", 2, stop=True))
            assert (node.end().interrupted, node.end().exit_code) == (True, None)


@pytest.mark.parametrize(
    ("asks", "cause"),
    [
        ({"image": "--help"}, "can't pull --help"),
        ({"image": "oci-archive:/image.tar"}, "names a file on the node"),
        (IN_IMAGE | {"workdir": "/bin/sh/x"}, "its container: Error"),
        (IN_IMAGE | {"mounts": (Mount("/no/such/path", "/data"),)}, "no such path"),
    ],
)
def test_a_container_that_cannot_start_is_refused_with_the_cause(node, asks, cause):
    end, _ = node.run("true", asks=asks)
    assert (end.state, containers()) == ("refused", [])
    assert cause in end.message


def test_a_missing_program_is_a_failure_of_the_job(node):
    end, _ = node.run(("--absent",), asks=IN_IMAGE)
    assert end.state == "exited" and end.exit_code


def test_a_containers_use_is_its_own_and_not_its_runtimes(node):
    start(node, "echo up; x=x; while [ ${#x} -lt 3000000 ]; do x=$x$x; done; echo full; sleep 600; true")
    node.until_logged("full")
    run = node.only_run()
    use = ProcessTable().use_of(run, run.claim())
    assert use.pids == {each.pid for each in processes.family([], [run.claim().token])} - {run.claim().pid}
    assert use.cpu_seconds is not None and 3_000_000 < use.memory < 30_000_000
