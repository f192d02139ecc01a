import json
import shutil
import zipfile

from tests.support.cli import PROJECT
from tests.support.installing import built_wheel, check, copy_project, new_python, without_this_python


def install(lab, spec, *, with_dependencies):
    lab.env = without_this_python(lab.env)
    tools = new_python(lab.top / "python", with_dependencies=with_dependencies)
    options = ["--no-compile", "--no-deps"] if with_dependencies else ["--no-compile"]
    check(tools / "python", "-m", "pip", "install", *options, spec, cwd=lab.top, env=lab.env)
    where = check(
        tools / "python", "-c", "import reconciler; print(reconciler.__file__)", cwd=lab.top, env=lab.env
    )
    assert where.startswith(str(tools.parent))
    return lambda *arguments: json.loads(
        lab.run(*arguments, "-o", "json", command=[tools / "reconciler"]).stdout
    )


def applies_the_example(lab, reconciler):
    shutil.rmtree(lab.repo)
    shutil.copytree(PROJECT / "examples" / "cluster-repo", lab.repo)
    reconciler("apply", "--yes", "--wait")
    assert {each["state"] for each in reconciler("jobs")} == {"succeeded"}


def test_from_a_wheel_with_only_its_declared_dependencies(lab, tmp_path_factory):
    wheel = built_wheel(tmp_path_factory)
    static = zipfile.Path(wheel, "reconciler/server/dashboard/static/")
    assert (static / "xterm-headless.js").exists()
    assert b"Permission is hereby granted" in (static / "xterm-headless.txt").read_bytes()
    reconciler = install(lab, wheel, with_dependencies=False)
    applies_the_example(lab, reconciler)
    assert reconciler("init", lab.top / "new")["installFrom"] == wheel.as_uri()
    assert reconciler("validate", lab.top / "new", "--strict") == {"diagnostics": []}


def test_from_a_git_url(lab):
    source = copy_project(lab.top / "source")
    for arguments in (["init"], ["add", "."], ["commit", "--message", "The product"]):
        lab.git("-C", source, *arguments)
    reconciler = install(lab, f"git+{source.as_uri()}", with_dependencies=True)
    applies_the_example(lab, reconciler)
    started = reconciler("init", lab.top / "new")
    assert started["installFrom"] == f"git+{source.as_uri()}@{lab.git('-C', source, 'rev-parse', 'HEAD')}"
    assert "CI can't reach" in started["warnings"][0]
