"""What a member's job may mount or otherwise reach, from the repo's text to the refusal."""

import subprocess

import pytest

from reconciler.backends.kubernetes import names
from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation
from reconciler.backends.kubernetes.pod_specs import containers_of
from reconciler.backends.kubernetes.volumes import PodVolumes
from reconciler.calendars import CALENDAR
from reconciler.control.submitting.unreviewed import refuse_unreviewed
from reconciler.model.people import Forbidden
from reconciler.repo.load import load
from reconciler.reports.desired_diff import changes
from tests.support.cli import doc, job

ALLOWED = [{"source": "/data", "readOnly": True}, {"source": "/scratch/"}, {"claim": "ours"}]


def mounting(**mount):
    return {"mounts": [{"target": "/m", **mount}]}


def desired_with(lab, spec, hook_image="busybox", **project):
    lab.write("cluster", doc("Cluster", "lab", kubernetes={"hookImage": hook_image}))
    lab.write("projects", doc("Project", "team-a", **project))
    lab.write("jobs", job("a", image="python", **spec))
    return load(lab.repo).require()


@pytest.mark.parametrize(
    ("backend", "allowed", "spec", "refusal"),
    [
        ("kubernetes", None, {}, ""),
        ("kubernetes", None, mounting(source="/"), "may not mount the node's /"),
        ("kubernetes", None, mounting(claim="theirs"), "may not mount the claim theirs"),
        ("kubernetes", None, {"source": {"repo": "file:///var/lib"}}, "may not mount the node's /var/lib"),
        ("kubernetes", None, {"source": {"repo": "https://example.org/code"}}, ""),
        ("kubernetes", ALLOWED, mounting(source="/data", readOnly=True), ""),
        ("kubernetes", ALLOWED, mounting(source="/data"), "may only read"),
        ("kubernetes", ALLOWED, mounting(source="/scratch"), ""),
        ("kubernetes", ALLOWED, mounting(source="/scratch/link"), "may not mount"),
        ("kubernetes", ALLOWED, mounting(source="/"), "may not mount"),
        ("kubernetes", ALLOWED, mounting(claim="ours"), ""),
        ("agents", None, mounting(source="/anything"), ""),
        ("agents", [], mounting(source="/anything"), "may not mount"),
    ],
)
def test_a_member_mounts_only_what_the_project_allows(lab, backend, allowed, spec, refusal):
    desired = desired_with(lab, spec, allowedMounts=allowed)
    try:
        refuse_unreviewed(desired.jobs["team-a/a"], desired, backend)
    except Forbidden as error:
        assert refusal and refusal in error.message
    else:
        assert not refusal


def test_a_members_image_is_never_shown_the_node(lab):
    desired = desired_with(lab, mounting(source="/scratch"), hook_image=None, allowedMounts=ALLOWED)
    with pytest.raises(Forbidden, match="own image"):
        refuse_unreviewed(desired.jobs["team-a/a"], desired, "kubernetes")


def test_the_check_of_mounts_follows_no_link_that_a_members_image_has_left(lab, tmp_path):
    launch = desired_with(lab, mounting(source="/scratch")).jobs["team-a/a"].launch
    about = PodAnnotation(VERSION, folder="/folder", sources=("/scratch",), check_image="busybox")
    [check] = [each for each in PodVolumes(launch, about).init_containers() if each["name"] == names.PREPARE]
    for folder in ("node/scratch", "own", "user"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "node/theirs").write_text("private\n")
    (tmp_path / "user/id").symlink_to("../node/theirs")
    command = [each.replace("/reconciler-prepare", str(tmp_path)) for each in check["command"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "its image didn't say which user it runs as\n")


def test_a_job_does_not_choose_which_gpus_its_pod_is_given(lab):
    name = "NVIDIA_VISIBLE_DEVICES"
    for spec in ({"env": {name: "all"}}, {"secrets": {name: "gpus"}}):
        wanted = desired_with(lab, spec | {"resources": {"gpus": 1}}).jobs["team-a/a"]
        pod = containers_of(wanted, wanted.terms.request, {}, PodAnnotation(VERSION), "reconciler", "")
        assert name not in [each["name"] for each in pod["containers"][0]["env"]]


def test_a_plan_shows_who_gains_or_loses_access_and_to_what(lab):
    before = desired_with(lab, {}, members=["ana", "ben"])
    after = desired_with(lab, {}, members=["ben", "j.doe@example.org"], allowedMounts=ALLOWED)
    (change,) = changes(before, after, CALENDAR)
    assert {each.field: (each.before, each.after) for each in change.fields} == {
        "access of ana": ("member", ""),
        "access of j.doe@example.org": ("", "member"),
        "allowedMounts": ("", "claim ours, /data (read-only), /scratch/"),
    }
