"""The dashboard in a browser, on Kubernetes."""

from base64 import b64encode
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.cli import doc, eventually
from tests.support.dashboard import chromium
from tests.support.dcgm import lines, stand_in_exporter
from tests.support.kube import OURS, THEIRS, guest, pod_path
from tests.support.kubelet import Kubelet
from tests.support.pages.checks import on_every_back_end
from tests.support.pages.site import GPUS, LOAD, OTHER_LOOPBACK, SECRET, Site

pytestmark = pytest.mark.xdist_group("kubernetes")

# From outside, it would ask the API server for the exporter's metrics, which passes nothing on to loopback.
AS_IF_IN_THE_CLUSTER = """
from reconciler.backends.kubernetes.credentials import Credentials
Credentials.is_in_cluster = property(lambda _: True, lambda *_: None)
"""


class KubernetesSite(Site):
    is_simulated = offers_a_token = False
    odd_label = "12.30"  # Kubernetes allows no colon
    job_spec = {"image": "job"}

    @staticmethod
    def project(name, **spec):
        return doc("Project", name, **spec)

    def start(self, kubelet, exporter):
        self.plane, self.kubelet, self._exporter = kubelet.plane, kubelet, exporter
        kubelet.pod_address = self.host
        for name, gpus in GPUS.items():
            kubelet.add_node(name, gpus=gpus)
        self.plane.post(f"{THEIRS}/pods", guest("dcgm", "spot-0", labels={"app": "dcgm"}))
        settings = {"dcgmExporter": {"namespace": "default", "selector": "app=dcgm", "port": exporter.port}}
        self.fleet.write("cluster", doc("Cluster", "lab", kubernetes=settings))
        self.serve("--kubernetes", first=AS_IF_IN_THE_CLUSTER)

    def set_secret(self):
        data = {"key": b64encode(SECRET.encode()).decode()}
        self.plane.post(f"{OURS}/secrets", {"metadata": {"name": "reconciler-project-team-a"}, "data": data})

    def start_jobs(self):
        super().start_jobs()
        self._exporter.text = "".join(
            lines(gpu, f"reconciler/{self.pod_of(f'vision/{name}')['metadata']['name']}", percent=percent)
            for gpu, (name, percent) in enumerate(LOAD.items())
        )

    def pod_of(self, job):
        return eventually(lambda: self.plane.job_pods("Running").get((job, 0)))


@pytest.fixture(scope="module")
def site(control_plane, tmp_path_factory):
    top = tmp_path_factory.mktemp("site")
    with ExitStack() as stack:
        stack.callback(control_plane.wipe)
        kubelet = Kubelet(control_plane, top / "kubelet", pause=0.25)
        stack.callback(kubelet.stop)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("KUBECONFIG", str(control_plane.config))
        exporter = stack.enter_context(stand_in_exporter(OTHER_LOOPBACK))
        browser = stack.enter_context(chromium())
        yield stack.enter_context(KubernetesSite.running(browser, top, kubelet, exporter))


@on_every_back_end
def test_pages(site, check):
    site.check(check)


def test_a_log_that_may_lack_its_beginning_says_so_in_the_page_and_the_download(site):
    def check(site, page):
        page.goto("/jobs/team-a/late")
        expect(page.locator("#output")).to_contain_text("the kubelet has rotated the log")
        warning, *output = site.download().decode().splitlines()
        assert "the kubelet has rotated the log" in warning and output == ["a late line"]

    site.fleet.write("late", site.job("late", command="echo a late line; sleep 600", resources={}))
    pod, earlier = site.pod_of("team-a/late"), datetime.now(UTC) - timedelta(minutes=1)
    running = {"running": {"startedAt": earlier.strftime("%Y-%m-%dT%H:%M:%SZ")}}
    status = pod["status"]["containerStatuses"][0] | {"state": running}
    site.plane.patch(f"{pod_path(pod)}/status", {"status": {"containerStatuses": [status]}})
    eventually(lambda: site.fleet.get("logs", job="team-a/late")["data"])
    site.check(check)
