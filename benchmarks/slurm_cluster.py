"""A real Slurm with fake GPUs, tuned to schedule at once. It runs from Debian's packages, unpacked into a folder.

Slurm listens on every address, so it is started only in a network namespace that has nothing but loopback.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.clusters import CORES, GPUS_A_NODE
from benchmarks.daemons import daemon, until

PACKAGES = "libhwloc15 liblua5.1-0 libmunge2 munge slurm-wlm-basic-plugins slurm-client slurmctld slurmd"
CONFIG = """
ClusterName=peer
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
PluginDir={plugins}
MailProg=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=n[1-{nodes}] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-{port}] CPUs={cores} Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


class SlurmCluster:
    def __init__(self, bench: Bench, root: Path, folder: Path) -> None:
        self.plugins = next(root.glob("usr/lib/*/slurm-wlm"))
        self.env = bench.environment() | {
            "PATH": os.pathsep.join(map(str, (root / "usr/bin", root / "usr/sbin", *os.get_exec_path()))),
            "LD_LIBRARY_PATH": os.pathsep.join(
                map(str, (self.plugins.parent, self.plugins, root / "usr/lib"))
            ),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LC_ALL": "C",
        }

    def says(self, *command: str) -> str:
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, check=False
        ).stdout.strip()

    def is_idle(self) -> bool:
        return not self.says("squeue", "--noheader")


@contextmanager
def slurm_cluster(bench: Bench, root: Path, nodes: int) -> Iterator[SlurmCluster]:
    folder = bench.folder("slurm/peer")
    slurm, names = SlurmCluster(bench, root, folder), [f"n{number + 1}" for number in range(nodes)]
    sizes = {"nodes": nodes, "port": 17000 + nodes, "cores": CORES, "gpus": GPUS_A_NODE}
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, plugins=slurm.plugins, **sizes))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS_A_NODE - 1}]\n")
    for index in range(GPUS_A_NODE):
        (folder / f"gpu{index}").touch()
    for name in ("state", *(f"spool-{each}" for each in names)):
        (folder / name).mkdir()
    for name in ("slurmctld", "slurmd", "slurmstepd"):  # under their own names, they ignore `Gres=`
        (folder / name).symlink_to(root / f"usr/sbin/{name}-wlm")
    bench.run("mungekey", "--create", f"--keyfile={folder}/munge.key", env=slurm.env)
    with ExitStack() as stack:
        files = [f"--{each}-file={folder}/munge.{each}" for each in ("key", "pid", "seed")]
        munge = "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files
        stack.enter_context(daemon(folder / "munged.out", slurm.env, *munge))
        until((folder / "munge.socket").exists, "munged to listen")
        stack.enter_context(daemon(folder / "slurmctld.out", slurm.env, folder / "slurmctld", "-D"))
        until(lambda: "UP" in slurm.says("scontrol", "ping"), "slurmctld to answer", 0.2)
        for name in names:
            slurmd = folder / "slurmd", "-D", "-d", folder / "slurmstepd", "-N", name
            stack.enter_context(daemon(folder / f"{name}.out", slurm.env, *slurmd))
        states = "sinfo", "--noheader", "--Node", "--format=%T,%G"
        until(
            lambda: slurm.says(*states).split() == [f"idle,gpu:{GPUS_A_NODE}"] * nodes, "Slurm's nodes", 0.2
        )
        stack.callback(slurm.says, "scancel", "--user=root")
        yield slurm
