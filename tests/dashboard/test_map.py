"""The GPU map, in a page and in a terminal."""

import re
from collections import Counter

from msgspec.structs import replace

from reconciler.model.gpu_map import GpuPiece
from reconciler.model.project_marks import project_marks
from reconciler.model.samples import GpuSample, NodeSample, ReplicaSample
from reconciler.render.gpu_map import watch_text
from reconciler.server.dashboard.map_shapes import Palette, blocks
from reconciler.server.dashboard.overview import overview
from reconciler.server.dashboard.rendering import render
from reconciler.server.dashboard.use_painter import UsePainter
from tests.support.clusters import Lab
from tests.support.dashboard import text_of, view_of


def page_of(cached, project=""):
    return text_of(
        render(
            "overview.html", section="Overview", status=cached.overview.status, **overview(cached, project)
        )
    )


def screen_of(cached, width=100, height=30):
    return [re.sub(r"\x1b\[\d+m", "", line) for line in watch_text(cached.overview, width, height)]


def test_fractions_instances_and_unusable_gpus_are_drawn():
    lab = Lab().projects(a=1, b=1).pool("parts", gpus=2, gpuPolicy="share").pool("mig", gpuPolicy="mig")
    lab.put("GpuPolicy", "share", schedule="share").put("Node", "parts-0", disabledGpus=[1])
    lab.put("GpuPolicy", "mig", schedule="mig", migProfiles=["3g.40gb", "2g.20gb"])
    lab.job("a/half", 0, {"gpuMemory": "50%"}).job("b/quarter", 0, {"gpuMemory": "20Gi"})
    lab.job("b/slice", 0, {"migProfile": "2g.20gb"}).apply()
    cached = view_of(lab)
    assert cached.nodes["parts-0"].gpus == ((GpuPiece("a/half", 0.5), GpuPiece("b/quarter", 0.25)), ())
    assert cached.nodes["mig-0"].gpus == (
        (GpuPiece(None, 0.428571, "3g.40gb"), GpuPiece("b/slice", 0.285714, "2g.20gb")),
    )
    page = page_of(cached)
    assert 'class="part c0" x="0.0" width="22.0"' in page and 'class="part c1" x="22.0" width="11.0"' in page
    assert "GPU 0: free, 3g.40gb; b/slice, 2g.20gb" in page and "GPU 1: disabled in the repo" in page
    screen = "\n".join(screen_of(cached))
    assert "parts-0 [ +/  x  ]" in screen and "mig-0 [ B/ ]" in screen


def test_a_lost_and_a_cordoned_node_are_named_in_words():
    lab = Lab().projects(a=1).pool(count=2).put("Node", "gpu-1", state="cordoned")
    lab.apply()
    lab.report("gpu-0", ready=False, silent_since=lab.now - 3600)
    lab.step()
    cached = view_of(lab)
    tiles = re.findall(
        r'class="tile (\w+)" id="node-(.*?)".*?class="badge.*?>(.*?)<', page_of(cached), re.DOTALL
    )
    assert tiles == [("gone", "gpu-0", "lost"), ("closed", "gpu-1", "cordoned")]
    assert "  gpu: 0 of 2 GPUs, 2 nodes, 1 lost, 1 cordoned" in screen_of(cached)


def test_a_large_cluster_has_a_dot_for_every_gpu_and_fits_a_terminal():
    lab = Lab().projects(a=500, b=100).pool(count=120, gpus=8).put("Node", "gpu-70", state="cordoned")
    lab.projects(lab=None).put("Project", "b", parent="lab")
    lab.job("a/big", 8, replicas=60).job("b/small", 4, replicas=10).apply()
    cached = view_of(lab)
    found = list(blocks(cached.overview.nodes, Palette(project_marks("ab", {}))))
    dots = Counter()
    for block in found:
        dots.update({name: path.count("M") for name, path in block.paths.items()})
    assert dots == {"c0": 480, "c1": 40, "free": 440, "closed": 1}
    assert [(each.first, each.out) for each in found] == [("gpu-0", 0), ("gpu-50", 1), ("gpu-100", 0)]
    assert 'class="gpu"' not in page_of(cached) and 'href="/nodes?pool=gpu&amp;page=3"' in page_of(cached)
    for picked in (page_of(cached, "b"), page_of(cached, "lab")):
        assert '<path class="c1"' in picked and '<path class="c0"' not in picked
    screen = screen_of(cached, 80, 24)
    assert len(screen) <= 24 and max(map(len, screen)) <= 80
    assert screen[-1].startswith("    A" + "█" * 36 + "B")


def test_dots_that_are_coloured_by_use_are_unknown_where_there_is_no_sample():
    lab = Lab().projects(a=3).pool(count=2, gpus=2).job("a/gang", replicas=3)
    lab.apply()
    cached, attempt = view_of(lab), lab.records.jobs["a/gang"].attempt
    for rank, level in enumerate((0.0, 0.7)):
        node = attempt.placements[rank].node
        others = cached.view.real_use.samples.get(node, NodeSample(0, 10)).replicas
        replicas = (*others, ReplicaSample(attempt.serial, rank, (GpuSample(level),)))
        cached.view.real_use.samples[node] = NodeSample(lab.now, 10, (), replicas)
    (block,) = blocks(cached.overview.nodes, UsePainter(cached))
    dots = {name: path.count("M") for name, path in block.paths.items()}
    assert dots == {"use-0": 1, "use-3": 1, "use-unknown": 1, "free": 1}


def test_text_from_the_cluster_stays_text():
    lab = Lab().projects(a=1).pool()
    lab.apply()
    cached = view_of(lab)
    cached.overview = replace(cached.overview, status=replace(cached.overview.status, trouble="<i>\x1b[2J"))
    assert "&lt;i&gt;" in page_of(cached) and "<i>" not in page_of(cached)
    assert "\x1b" not in "".join(screen_of(cached))


def project_tags(names):
    return {name: mark.tag for name, mark in project_marks(names, {}).items()}


def test_every_project_has_a_tag_of_its_own():
    assert project_tags(["team-b", "team-a", "vision", "video"]) == {
        "team-a": "A",
        "team-b": "B",
        "video": "V",
        "vision": "Vi",
    }
    tags = project_tags(f"team-{number}" for number in range(500)).values()
    assert len(set(tags)) == 500 and max(map(len, tags)) == 2
