"""The cache saves parsing, and never changes an answer."""

import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from reconciler.repo import cache, cache_file
from reconciler.repo.load import load
from tests.repo.helpers import BASE, PROJECT_ROOT, commit, doc, git, job, pool, write

PADDING = {"padding": "#\n" * cache.SMALLEST_REPO}


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("RECONCILER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SMALLEST_REPO", 0)
    return tmp_path / "cache"


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files that have been parsed."""
    names, read_entries = [], cache.read_entries
    monkeypatch.setattr(cache, "read_entries", lambda *file: names.append(file[0]) or read_entries(*file))
    return names


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "repo", BASE | {"a": job(name="a"), "b": job(name="b")})


def answer(loaded):
    places = {
        name: entry.document.file_and_line
        for each in loaded.inventory.by_kind.values()
        for name, entry in each.items()
    }
    return msgspec.json.encode(loaded.desired), loaded.diagnostics, places


def uncached(folder, revision=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECONCILER_CACHE_DIR", "off")
        return answer(load(folder, revision))


def test_only_a_changed_file_is_parsed_in_a_folder_or_a_commit(folder, cache_dir, parsed):
    git(folder, "init")
    first = commit(folder)
    load(folder)
    parsed.clear()
    write(folder, {"a": job("run: 2", name="a")})
    second = commit(folder)
    old, new = load(folder, first).require(), load(folder, second).require()
    assert (load(folder).require(), load(folder, first).require()) == (new, old)
    assert parsed == ["a.yaml"]
    assert old.jobs["team/a"].run_hash != new.jobs["team/a"].run_hash


JOB_FIELDS = [
    *("constraints: [tier gt 1.5]", "constraints: tier=2", "matchLabels: {zone: ~}", "sameLabel: tier"),
    *(
        "env: {A: null, B: 1.10}",
        "matrix: {A: [1, 2]}",
        "resources: {gpus: 2}",
        "resources: {gpuCompute: 5%}",
    ),
    *("preemptible: false", "tolerations: [spot]", "restart: never", "gracePeriod: 30s", "maxRetries: 1"),
    *(
        "source: {repo: /r, ref: HEAD}",
        "source: {repo: /r}",
        "timeout: 1h",
        "checkpointEvery: 30m",
        "ports: [http]",
        "run:",
        "oops: 1",
    ),
]
OTHER_FILES = {
    "cluster": [doc("Cluster", "lab", each) for each in ("", "jobDefaults: {constraints: tier=1}")],
    "schema": [
        doc("LabelSchema", "s", f"keys: {{tier: {each}}}")
        for each in ("", "{type: number}", "{type: version}", "{deprecated: old}", "{schema: {enum: [1]}}")
    ],
    "project": [doc("Project", "team", each) for each in ("quota: 2", "limit: 1", "paths: [x/]", "quota:")],
    "pool": [pool("labels: {tier: 2, zone: ~}"), pool("taints: [spot:NoSchedule]"), pool("labels: {a: }")],
    ".reconcilerignore": ["", "y/\n", "1.yaml\n"],
}


def edit(folder, chance):
    jobs = sorted(folder.glob("[xy]/*.yaml"))
    name, kind = f"{chance.choice('xy')}/{chance.randrange(2)}.yaml", chance.random()
    if kind < 0.35 or not jobs:
        names = (f"j{chance.randrange(30)}" for _ in range(chance.randint(1, 2)))
        write(folder, {name: "".join(job(chance.choice(JOB_FIELDS), name=each) for each in names)})
    elif kind < 0.7:
        name = chance.choice(list(OTHER_FILES))
        write(folder, {name: chance.choice(OTHER_FILES[name])})
    else:
        path = chance.choice(jobs)
        text = path.read_text()
        if kind > 0.75:  # else it is copied
            path.unlink()
        if kind < 0.9:  # else it is deleted
            write(folder, {name: chance.choice(("", "# moved down\n")) + text})


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_give_the_same_with_and_without_it(folder, cache_dir, parsed, seed):
    chance, codes, loads = random.Random(seed), set(), 0
    load(folder)
    for _ in range(80):
        edit(folder, chance)
        expected = uncached(folder)
        parsed.clear()
        loaded = load(folder)
        assert answer(loaded) == expected
        assert "a.yaml" not in parsed
        codes |= {each.code for each in loaded.diagnostics}
        loads += loaded.desired is not None
    assert loads and len(codes) > 4


def flip_a_letter(path):
    path.write_bytes(path.read_bytes().replace(b"train", b"trail"))


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_letter,
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
        lambda path: path.symlink_to(path.rename(path.with_suffix(".elsewhere"))),
        replace_with(Path.mkdir),
        replace_with(os.mkfifo),
        lambda path: shutil.rmtree(path.parent),
    ],
)
def test_a_damaged_or_exposed_cache_is_a_miss(folder, cache_dir, parsed, damage):
    expected = answer(load(folder))
    damage(*cache_dir.iterdir())
    parsed.clear()
    assert answer(load(folder)) == expected
    assert len(parsed) == 5


def test_with_nowhere_to_write_a_process_still_remembers(folder, cache_dir, parsed):
    cache_dir.write_text("not a folder")
    assert answer(load(folder)) == answer(load(folder))
    assert len(parsed) == 5


def test_it_is_private_and_bounded(tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(cache_file, "MOST_BYTES", 3000)
    for number in range(12):
        load(write(tmp_path / str(number), BASE | {"a": job()}))
    for number in range(30):
        load(write(tmp_path / "0", {"a": job(f"run: {number}")}))
    files = list(cache_dir.iterdir())
    assert 1 < len(files) < 12 and sum(each.stat().st_size for each in files) <= 3000
    assert {each.stat().st_mode & 0o777 for each in (cache_dir, *files)} == {0o700, 0o600}
    (cache_dir / "notes.txt").write_text("not ours")
    for each in cache_dir.iterdir():
        os.utime(each, (0, 0))
    load(write(tmp_path / "new", BASE))
    assert sorted(each.suffix for each in cache_dir.iterdir()) == [".parsed", ".txt"]


def test_loads_at_once(folder, cache_dir):
    def run_of_a(number):
        loaded = load(folder, overlay={"a.yaml": job(f"priority: {number % 7}", name="a").encode()})
        return loaded.require().jobs["team/a"].terms.priority

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run_of_a, range(60))) == [number % 7 for number in range(60)]
    assert len(list(cache_dir.iterdir())) == 1


def test_the_command_keeps_it_in_the_users_cache_folder_unless_it_is_off(lab):
    write(lab.repo, PADDING)
    lab.env["RECONCILER_CACHE_DIR"] = "off"
    lab.run("validate")
    assert not (lab.top / "xdg-cache").exists() and not (lab.repo / "off").exists()
    del lab.env["RECONCILER_CACHE_DIR"]
    lab.run("validate")
    assert len(list((lab.top / "xdg-cache" / "reconciler").iterdir())) == 1


def test_a_full_disk_leaves_nothing_behind(lab):
    write(lab.repo, PADDING)
    limited = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50)); import reconciler.__main__"
    )
    assert lab.run("validate", command=[sys.executable, "-B", "-c", limited]).stderr == ""
    assert not list((lab.top / "xdg-cache" / "reconciler").iterdir())


def test_edited_code_reads_nothing_that_the_old_code_stored(tmp_path, folder, cache_dir):
    package = shutil.copytree(PROJECT_ROOT / "reconciler", tmp_path / "copy" / "reconciler")
    code = (
        "import pathlib, sys; from reconciler.repo.load import load;"
        "print(load(pathlib.Path(sys.argv[1])).require().jobs['team/a'].max_retries)"
    )

    def retries():
        command = [sys.executable, "-c", code, write(folder, PADDING)]
        return subprocess.check_output(command, cwd=package.parent, text=True).strip()

    assert retries() == "3" and list(cache_dir.iterdir())
    source = package / "repo" / "documents" / "job_conversion.py"
    source.write_text(source.read_text().replace("3 if spec.max_retries", "44 if spec.max_retries"))
    assert retries() == "44"


def test_the_codes_version_covers_all_that_decides_what_is_stored():
    code = "import sys, reconciler.repo.cache; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {each.split(".")[1] for each in modules if each.startswith("reconciler.")} == set(cache_file.CODE)


@pytest.mark.parametrize("place", ["top/.cache", "top/lab/.cache", "link"])
def test_a_cache_that_a_commit_could_bring_is_not_read(tmp_path, cache_dir, parsed, monkeypatch, place):
    folder = write(tmp_path / "top" / "lab", BASE)
    git(folder.parent, "init")
    load(folder)
    (tmp_path / "link").symlink_to("top/.cache")
    cache_dir.rename((tmp_path / place).resolve())
    monkeypatch.setenv("RECONCILER_CACHE_DIR", str(tmp_path / place))
    parsed.clear()
    load(folder).require()
    assert len(parsed) == len(BASE)
