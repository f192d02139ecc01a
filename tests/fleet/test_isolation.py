"""Where members' jobs are kept from other projects', and how the commands say where they aren't."""

import pwd
import shutil
from contextlib import closing

from reconciler.agent.users import can_keep_projects_apart
from reconciler.backends.local import LocalBackend
from reconciler.control.inspecting import reads
from reconciler.control.inspecting.cluster_view import ClusterView
from tests.support.cli import COMMAND, doc, job, need
from tests.support.fleet import LiveFleet


def test_an_agent_keeps_projects_with_one_run_as_apart_or_is_named(tmp_path):
    need(
        "",
        can_keep_projects_apart() and shutil.which("setpriv"),
        "this needs a root that may mount, and setpriv",
    )
    users = {"team-a": "daemon", "team-b": "daemon", "team-c": "bin"}
    with closing(LiveFleet(tmp_path)) as fleet:
        projects = (doc("Project", name, runAs=user, members=["ana"]) for name, user in users.items())
        fleet.write("projects", *projects)
        fleet.write("jobs", *(job(name, name, command="id -g >group") for name in users))
        fleet.serve(fleet.repo), fleet.agent("gpu-0", gpus=3)
        fleet.until_states(**dict.fromkeys(users, "succeeded"))
        a, b, c = (int(each.read_text()) for each in sorted(fleet.agent_dir("gpu-0").glob("work/*/*/group")))
        assert len({a, b, pwd.getpwnam("daemon").pw_gid}) == 3 and c == pwd.getpwnam("bin").pw_gid
        assert fleet.get("status")["warnings"] == []

        fleet.agent("gpu-1", command=["setpriv", "--bounding-set=-sys_admin", *COMMAND])
        fleet.until("nodes", "pool", {"gpu-1": "main"})
        assert "environment on gpu-1:" in fleet.get("status")["warnings"][0]
        assert fleet.run("nodes").stdout.endswith("each other's folders and environment on gpu-1.\n")


def test_a_server_on_the_local_back_end_warns_that_members_are_admins(lab):
    lab.write("projects", doc("Project", "team-a", members=["ana"]))
    lab.apply()
    served = ClusterView(None, backend=LocalBackend(lab.state, "lab")).read(reads.status)
    assert "any member can act as an admin" in served.warnings[0]
    assert lab.json("status")["warnings"] == []
