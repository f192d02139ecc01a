"""Small cluster repos, written as text because the text is what is under test."""

import os
import subprocess
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
EXAMPLE = PROJECT_ROOT / "examples" / "cluster-repo"


def doc(kind, name, *spec):
    """Five lines, then one for each of the spec: the first is line 6."""
    lines = "".join(f"  {line}\n" for line in spec)
    return f"---\napiVersion: reconciler/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n{lines}"


def job(*spec, name="j"):
    return doc("Job", name, *spec, "project: team", "command: [train]")


def pool(*spec, name="main"):
    return doc("NodePool", name, *spec, f'nodes: ["{name}-*"]')


BASE = {"cluster": doc("Cluster", "lab"), "project": doc("Project", "team"), "pool": pool()}


def write(folder, files):
    for name, content in files.items():
        path = folder / (name if "." in name else f"{name}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def found(loaded):
    return [(each.code, each.line) for each in loaded.diagnostics]


def only(loaded):
    assert len(loaded.diagnostics) == 1, loaded.diagnostics
    return loaded.diagnostics[0]


def git(folder, *arguments):
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(
        command, cwd=folder, env=env, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit(folder, message="Change"):
    git(folder, "add", "-A")
    git(folder, "commit", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")
