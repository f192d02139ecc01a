"""The flags that describe a job. They are added in one place to `submit` and `run`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from reconciler.cli.common.options import argument, flag

_Text = str | None
_Texts = list[str] | None

Command = Annotated[
    _Texts, argument("COMMAND", "What to run, after `--`. One argument with spaces is run by `sh -c`.")
]


def _given(
    gpus: Annotated[_Text, flag("-g --gpus N", "GPUs for each replica. By default, none.")] = None,
    gpu_memory: Annotated[_Text, flag("--gpu-memory SIZE", "A share of each GPU: 8Gi or 46%.")] = None,
    gpu_compute: Annotated[
        _Text, flag("--gpu-compute PERCENT", "A share of each GPU's compute: 30%.")
    ] = None,
    mig_profile: Annotated[_Text, flag("--mig-profile PROFILE", "A MIG instance: 1g.10gb.")] = None,
    cpu: Annotated[_Text, flag("--cpu CORES", "Cores for each replica: 4, 0.5 or 500m.")] = None,
    memory: Annotated[_Text, flag("--memory SIZE", "Main memory for each replica: 16Gi.")] = None,
    replicas: Annotated[_Text, flag("--replicas N", "Copies that start together, as a gang.")] = None,
    image: Annotated[_Text, flag("-i --image IMAGE", "The container image to run in.")] = None,
    env: Annotated[_Texts, flag("-e --env K=V", "A variable. May be repeated.")] = None,
    secrets: Annotated[
        _Texts, flag("--secret VAR=NAME", "A variable from one of the project's secrets. May be repeated.")
    ] = None,
    ports: Annotated[_Texts, flag("--port NAME", "A free port, in $PORT_NAME. May be repeated.")] = None,
    workdir: Annotated[_Text, flag("--workdir PATH", "The folder on the node to run in.")] = None,
    match_labels: Annotated[
        _Texts, flag("--match-labels SELECTOR", "Labels that its nodes must have: env=pytorch.")
    ] = None,
    constraints: Annotated[
        _Texts,
        flag("--constraints SELECTOR", "What its nodes must meet: 'gpu-mem-gb gt 40'. May be repeated."),
    ] = None,
    tolerations: Annotated[
        _Texts, flag("--tolerate TAINT", "Allow nodes with this taint: spot=true. May be repeated.")
    ] = None,
    priority: Annotated[_Text, flag("--priority N", "Within its project, higher first.")] = None,
    non_preemptible: Annotated[
        bool, flag("--no-preemptible", "Never displace it. It then starts only within quota.")
    ] = False,
    restart: Annotated[_Text, flag("--restart WHEN", "never (the default), on-failure or always.")] = None,
    timeout: Annotated[_Text, flag("--timeout DURATION", "The limit for each attempt: 1h30m.")] = None,
    checkpoint_every: Annotated[
        _Text, flag("--checkpoint-every DURATION", "How often it saves work that it resumes from: 30m.")
    ] = None,
    after: Annotated[
        _Texts, flag("--after JOB", "Wait until this job or matrix has succeeded. May be repeated.")
    ] = None,
    after_ended: Annotated[
        _Texts, flag("--after-ended JOB", "Wait until it has ended in any way. May be repeated.")
    ] = None,
    cron: Annotated[
        _Text, flag("--cron TIMES", "Run it at these times, in the cluster's time zone: '0 2 * * *'.")
    ] = None,
    notify: Annotated[
        _Texts,
        flag(
            "--notify SECRET[:EVENTS]",
            "Send news of it to the address in this secret: slack, or slack:failure,displacement,end. May be repeated.",
        ),
    ] = None,
) -> dict[str, Any]:
    """Those that were given, each under the name of its field in `JobFlags`."""
    given = {name: value for name, value in locals().items() if value is not None}
    return given | {"preemptible": False} if given.pop("non_preemptible") else given


def with_job_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameter `job_flags` with the flags."""
    signature, added = inspect.signature(command), inspect.signature(_given).parameters

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = _given(**{name: arguments.pop(name) for name in added})
        command(job_flags=given, **arguments)

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for own in signature.parameters.values()
        for each in (added.values() if own.name == "job_flags" else [own])
    ]
    vars(run)["__signature__"] = signature.replace(parameters=parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
