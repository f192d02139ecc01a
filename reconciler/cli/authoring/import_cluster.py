"""`import`: makes a repo from a description of an existing cluster, and says what was written."""

import sys
from pathlib import Path
from typing import Annotated

from reconciler.cli.common.options import HERE, Output, argument, flag
from reconciler.cli.common.output import path_prefix, show, show_json
from reconciler.cli.common.target_flags import Context, Namespace, OnKubernetes, chosen_cluster
from reconciler.model.errors import ReconcilerError
from reconciler.model.names import counted
from reconciler.render.text import clean, next_command, warning_lines


def import_repo(
    source: Annotated[
        str | None,
        argument(
            "SOURCE",
            "A snapshot, `kubectl get nodes -o yaml` or `-o json`, or a listing of pools."
            " A file, or `-` for standard input. Leave it out with --kubernetes.",
        ),
    ] = None,
    folder: Annotated[Path | None, argument("DIR", "Where to write the repo. By default, here.")] = None,
    directory: Annotated[Path | None, flag("-C --directory DIR", "The same as DIR.")] = None,
    name: Annotated[
        str | None, flag("--name NAME", "The cluster's name. By default, the source's or the folder's.")
    ] = None,
    kubernetes: OnKubernetes = False,
    context: Context = None,
    namespace: Namespace = None,
    output: Output = "text",
) -> None:
    """Write a cluster repo from what exists. No file is overwritten."""
    from reconciler.control.authoring import import_cluster as importing

    if cluster := chosen_cluster(kubernetes, context, namespace):
        if folder:
            raise ReconcilerError("--kubernetes is the source", "Give only the folder to write to.")
        source, folder = None, Path(source) if source else None
    if folder and directory and folder != directory:
        raise ReconcilerError(f"both {folder} and -C {directory} say where to write", "Give one of them.")
    folder = folder or directory or HERE
    if cluster:
        from reconciler.backends.kubernetes.node_list import node_list

        source, content = "the cluster", node_list(cluster.api())
    elif source is None:
        raise ReconcilerError("there is nothing to import from", "Give a SOURCE, or --kubernetes.")
    else:
        source, content = "standard input" if source == "-" else source, _read(source)
    imported = importing.import_repo(source, content, folder, name)
    if output == "json":
        show_json(imported)
        return
    show(warning_lines(imported.warnings), error=True)
    sizes = (imported.pools, "pool"), (imported.nodes, "node"), (imported.jobs, "running job")
    show(clean(f"wrote {path_prefix(folder, Path.cwd())}{each}") for each in imported.written)
    show([f"Imported {imported.cluster}: {', '.join(counted(*each) for each in sizes)}."])
    given = [f"{key}={value}" for key, value in (("--context", context), ("--namespace", namespace)) if value]
    target = ["--kubernetes", *given] if cluster else []
    show(["", "Nothing is applied yet. To see what that would do:", next_command("plan", folder, *target)])


def _read(source: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    except OSError as error:
        raise ReconcilerError(
            f"can't read {source}: {error.strerror}", "Give a file, or - for standard input."
        ) from error
