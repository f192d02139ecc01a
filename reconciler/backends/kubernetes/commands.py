"""A container's `command` and `env`, written so that they mean in a Pod what they mean on an agent."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

from reconciler.agent.settings import OWN_FOLDER
from reconciler.agent.supervisor.container import USUAL_ENV
from reconciler.model import commands
from reconciler.model.jobs import Job
from reconciler.wire.versions import Json


def job_command(job: Job, rank: int, plain: Mapping[str, str], secrets: Sequence[Json]) -> Json:
    """The `command` and `env` of a replica. `secrets` are the entries of `env` that refer to a Secret."""
    unknown = [*commands.extensions_in_force(job.launch, plain), *(each["name"] for each in secrets)]
    command = commands.filled_in(
        job.launch, {**plain, **{name: commands.placeholder(name) for name in unknown}}
    )
    folders = (OWN_FOLDER, *commands.FOLDERS_IN_A_CONTAINER)
    return command_and_env(commands.with_interpreter(command, job.id, rank, folders), job, plain, secrets)


def command_and_env(
    command: Sequence[str], job: Job, plain: Mapping[str, str], secrets: Sequence[Json]
) -> Json:
    """For any command that runs with the job's variables.

    Only a process in the container can see the image's variables, so a shell extends those, and then becomes the
    command. It can't go before the image's own entry point, which we don't know.
    """
    extensions = commands.extensions_in_force(job.launch, plain)
    env = {name: value for name, value in plain.items() if name not in extensions}
    if not command:
        env |= {name: each.of(USUAL_ENV.get(name, "")) for name, each in extensions.items()}
    elif extensions:
        command = _through_a_shell(command, extensions)
    return {"command": list(map(_for_the_kubelet, command)), "env": [*variables(env), *secrets]}


def extending_lines(extensions: Mapping[str, commands.Extension]) -> list[str]:
    """Of a shell script that sets those variables."""
    lines = []
    for name, each in extensions.items():
        extended, alone = f'"${name}"'.join(map(shlex.quote, each.around)), shlex.quote(each.alone)
        lines.append(f'if [ -n "${name}" ]; then {name}={extended}; else {name}={alone}; fi; export {name}')
    return lines


def _through_a_shell(command: Sequence[str], extensions: Mapping[str, commands.Extension]) -> list[str]:
    """The command's text, which may come to hold secrets, is passed in arguments, so that no shell parses it."""
    lines, words, texts = extending_lines(extensions), [], []
    for argument in command:
        word = ""
        for at, part in enumerate(argument.split("\0")):
            if at % 2 and part in extensions:
                word += f"${{{part}}}"
            else:
                texts.append(commands.placeholder(part) if at % 2 else part)
                word += f"${{{len(texts)}}}"
        words.append(f'"{word}"')
    return ["/bin/sh", "-c", "\n".join([*lines, f"exec {' '.join(words)}"]), "sh", *texts]


def _for_the_kubelet(argument: str) -> str:
    """It fills in the secrets, whose values we never see."""
    parts = literal(argument.split("\0"))
    return "".join(f"$({part})" if at % 2 else part for at, part in enumerate(parts))


def literal(texts: Iterable[str]) -> list[str]:
    """The kubelet would expand `$(NAME)`, and halve `$$`."""
    return [text.replace("$", "$$") for text in texts]


def variables(env: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in zip(env, literal(env.values()), strict=True)]
