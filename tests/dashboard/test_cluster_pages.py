"""What the overview, the list of nodes and the calendar say of a cluster in the middle of a change."""

import html
import re
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit

from reconciler.control.inspecting import reads
from reconciler.model.desired import AppliedRevision, Revision
from reconciler.model.project_marks import with_marks
from reconciler.render.explanations import explanation_text
from reconciler.render.gpu_map import watch_text
from reconciler.render.views import status_text
from reconciler.server import metrics
from reconciler.server.dashboard import calendar_page, node_pages, overview
from reconciler.server.dashboard.rendering import render
from reconciler.server.dashboard.time_chart import Series
from tests.support.clusters import Lab
from tests.support.dashboard import text_of, view_of


def markup(template, values, lab, *arguments):
    cached = view_of(lab)
    return text_of(render(template, section="", status=cached.overview.status, **values(cached, *arguments)))


def words(template, values, lab, *arguments):
    text = re.sub(r"<(dd|dt|div)[^>]*>", " ", markup(template, values, lab, *arguments))
    return " ".join(html.unescape(re.sub("<[^>]*>", "", text)).split())


def front_page(lab):
    return words("overview.html", overview.overview, lab)


def status(lab):
    return " ".join(" ".join(status_text(view_of(lab).overview.status)).split())


def test_promised_gpus_count_as_used_only_once_the_map_shows_them():
    lab = Lab().pool(gpus=2).projects(a=1, b=1).jobs("a", 2)
    lab.apply()
    lab.jobs("b", 1).step()
    assert lab.stopping()
    assert "a 2 used · quota 1" in front_page(lab) and "b 0 used · 1 promised · quota 1" in front_page(lab)
    assert "b default 1 1 0 (+1 promised)" in status(lab)
    assert "0 used (+1 promised)" in "".join(watch_text(view_of(lab).overview, 100, 30))
    explained = [
        line for job in lab.desired.jobs for line in explanation_text(view_of(lab).read(reads.explain, job))
    ]
    assert {each.partition(" its quota")[0] for each in explained if " uses " in each} == {
        "  a uses 2 GPUs in default (-1 stopping), and will be within",
        "  b uses 0 GPUs in default (+1 promised), and will be within",
    }
    gauges = {
        (each.name.split("_")[-2], each.labels["project"]): each.value
        for family in metrics._projects(view_of(lab))
        for each in family.samples
    }
    assert [gauges[name, project] for name in ("used", "promised") for project in "ab"] == [2, 0, 0, 1]
    lab.settle()
    assert "a 1 used · quota 1" in front_page(lab) and "b 1 used · quota 1" in front_page(lab)


def test_a_pool_shows_the_policies_that_its_nodes_have():
    lab = Lab().pool(count=2).projects(a=2).jobs("a", 2, preemptible=False)
    lab.apply()
    lab.put("GpuPolicy", "share", schedule="share").put("NodePool", "gpu", gpuPolicy="share").settle()
    assert "gpu whole GPUs → share" in front_page(lab) and "gpu default -> share" in status(lab)
    lab.exit(next(job for job, (node,) in lab.running().items() if lab.records.nodes[node].cordoned))
    lab.settle()
    assert "gpu 1 whole GPUs, 1 share" in front_page(lab)
    lab.exit(*lab.running())
    lab.settle()
    assert "gpu share 0 of 2" in front_page(lab)


def test_a_failure_stays_while_it_is_retried_and_goes_with_a_success():
    lab = Lab().pool().projects(a=1)
    lab.apply()
    lab.put("GpuPolicy", "share", schedule="share").put("NodePool", "gpu", gpuPolicy="share")
    lab.settle(failing={"gpu-0": "verify"})
    lab.step(retry_up_to=10**6)
    while lab.records.nodes["gpu-0"].phase != "resetting":
        lab.answer("gpu-0", hooks=False)
        assert lab.step().events
    for text in (front_page(lab), status(lab), words("node.html", node_pages.node, lab, "gpu-0")):
        assert "the last try failed: the verify hook exited 3" in text
    lab.settle()
    assert lab.records.nodes["gpu-0"].failure is None and "exited 3" not in front_page(lab)


def test_a_project_keeps_its_tag_and_colour_as_others_come_and_go():
    lab = Lab().projects(vision=1, speech=1)

    def applied():
        return AppliedRevision(lab.desired, Revision("/repo"), 0)

    first, unmarked = with_marks(applied(), None), applied()
    lab.projects(video=1, audio=1)
    second = with_marks(applied(), first)
    assert second.marks == with_marks(applied(), unmarked).marks  # as after an upgrade
    assert first.marks.items() <= second.marks.items()
    assert len({x.tag for x in second.marks.values()}) == len({x.colour for x in second.marks.values()}) == 4
    lab.delete("Project", "speech")
    later = with_marks(applied(), with_marks(applied(), second))
    assert later.marks == {name: second.marks[name] for name in ("audio", "video", "vision")}


def test_nodes_are_found_by_name_and_by_any_label_and_a_slip_gets_a_hint():
    lab = Lab().projects(a=1).pool(count=2).pool("spot")
    lab.put("Node", "gpu-1", labels={"rack": "r1", "backup": "12:30", "owners": "a,b c"}).apply()
    cached = view_of(lab)

    def found(**query):
        page = node_pages.nodes(cached, **query)
        assert not page["problem"]
        return [each.node.name for each in page["page"].items], page["hint"]

    assert found(selector="gpu-1") == found(selector="rack") == (["gpu-1"], "")
    assert found(selector="SPO") == (["spot-0"], "") and found(selector="*-0")[0] == ["gpu-0", "spot-0"]
    for slip, meant in (("rakc=r1", "rack"), ("rakc!=r1", "rack"), ("rakc", "rack"), ("rack=r11", "r1")):
        assert f"Did you mean {meant!r}?" in found(selector=slip)[1]
    assert "Did you mean 'spot'?" in found(pool="spto")[1]
    links = re.findall(r'"mono"><a href="(.*?)"', markup("node.html", node_pages.node, lab, "gpu-1"))
    assert len(links) == len(cached.nodes["gpu-1"].node.labels)
    for each in links:
        assert "gpu-1" in found(**dict(parse_qsl(urlsplit(each).query)))[0]


def test_the_calendar_has_every_window_and_reservation_in_the_clusters_zone():
    lab = Lab().put("Cluster", "lab", timeZone="Europe/Berlin").projects(a=2, b=2).jobs("a", 1)
    lab.now = datetime.fromisoformat("2027-03-24T12:00+01:00").timestamp()
    assert "No pool has" in words("calendar.html", calendar_page.calendar, lab)
    lab.pool(gpus=4, rollout={"window": {"cron": "0 22 * * 6", "duration": "6h"}})
    lab.pool("cpu", gpus=0, rollout={"window": {"cron": "* * * * *", "duration": "1m"}}).apply()
    lab.put("GpuPolicy", "share", schedule="share").put("NodePool", "gpu", gpuPolicy="share")
    lab.put("Reservation", "paper", project="b", gpus=3, start="2027-03-29 09:00", end="2027-03-31").apply()
    page = words("calendar.html", calendar_page.calendar, lab)
    assert "Window of cpu open" in page and "No change waits for it." in page
    assert "Opens Sat 2027-03-27 22:00 CET Sat 2027-04-03 22:00 CEST" in page
    assert "Will change gpu-0 (default to share) Would stop a/a1" in page
    assert "From Mon 2027-03-29 09:00 CEST" in page and "Cuts The quotas of a (2), by " in page
    often, weekly = calendar_page.calendar(view_of(lab))["windows"]
    assert len(often.bars) <= 400 and [round(x) for x, _ in weekly.bars] == [28, 78]


def test_an_unknown_value_is_a_gap_in_a_chart():
    values = [None, 1, 1, 2.5, None, 0]
    assert Series("", values).path == "M1 0V1H3V2.5H4V0M5 0V0H6V0"
    assert Series("", values, "line").path == "M1 1H3V2.5H4M5 0H6"
