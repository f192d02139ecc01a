"""What a replica's Pod looks like. It needs no cluster."""

import pytest

from reconciler.backends.kubernetes.annotations import VERSION, PodAnnotation
from reconciler.backends.kubernetes.pod_specs import containers_of
from reconciler.model.jobs import Job, Launch, Request, Terms


@pytest.mark.parametrize(("command", "folder"), [(("train",), "/job"), ((), None)])
def test_an_images_own_command_starts_in_its_own_folder_even_with_an_upload(command, folder):
    job = Job("p", "a", Terms(Request()), Launch(command, image="app:1", upload="digest"), "hash")
    spec = containers_of(
        job, Request(), {}, PodAnnotation(VERSION), "reconciler", "", upload={"projected": {}}
    )
    [container] = spec["containers"]
    assert container.get("workingDir") == folder
    assert "/job" in [each["mountPath"] for each in container["volumeMounts"]]
