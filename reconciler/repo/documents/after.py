"""The field `after` of a Job."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from reconciler.model.errors import BadValue
from reconciler.model.jobs import LONGEST_MATRIX_NAME, Dependency
from reconciler.repo import limits
from reconciler.repo.documents import fields


def _job_name(text: str) -> str:
    for part in text.split("/", 1):
        fields.check_name(part, LONGEST_MATRIX_NAME)
    return text


_SCHEMA = fields.SCALAR_SCHEMA | {"pattern": f"^({fields.NAME_PATTERN}/)?{fields.NAME_PATTERN}$"}
_JobName = Annotated[str, AfterValidator(_job_name), WithJsonSchema(_SCHEMA)]


class ParentSpec(fields.Section):
    job: _JobName
    """A job or a matrix: its name, or PROJECT/NAME."""
    when: Literal["succeeded", "ended"] = "succeeded"
    """With ended, it may also have failed or been cancelled. Default: succeeded."""


def _entries(value: Any) -> Any:
    """A name alone stands for `job: NAME`, and one entry for a list of it."""
    entries = value if isinstance(value, list) else [value]
    if len(entries) > limits.PARENTS:
        raise BadValue(f"there are over {limits.PARENTS:,} entries", "Make them one matrix, and name that.")
    return [{"job": each} if isinstance(each, str) else each for each in entries]


_Entry = _JobName | ParentSpec
After = Annotated[list[ParentSpec], BeforeValidator(_entries, json_schema_input_type=_Entry | list[_Entry])]


def dependencies(project: str, specs: list[ParentSpec]) -> tuple[Dependency, ...]:
    return tuple(
        Dependency(each.job if "/" in each.job else f"{project}/{each.job}", each.when) for each in specs
    )
