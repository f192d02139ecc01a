"""What is taken out of a read's result before a `user` token gets it.

A user sees the whole queue, but the command, env and output only of their own projects' jobs. No listing has a
command or an env. The danger is free text: a node's message about a job may quote its command, image or output,
a diagnostic quotes a line of the repo, and the output of hooks and health checks is the administrator's. Each function
here takes a result and the caller's projects, and `reads.for_users` ties one to each read that users may ask for.
"""

import re
from collections.abc import Collection, Iterable
from typing import TypeVar

from msgspec.structs import replace

from reconciler.control.inspecting.snapshots import shareable_cause
from reconciler.model import events as e
from reconciler.model import views as v
from reconciler.model.gpu_map import Overview
from reconciler.model.jobs import project_of
from reconciler.reports.deferral_reasons import NEXT_RUN

T = TypeVar("T")
Projects = Collection[str]

_QUOTATION = re.compile(r" \(.*\)", re.DOTALL)  # reasons and events quote a node's message in parentheses
_SECRET = re.compile(r"the secret \S+")
_NOT_SHOWN = "only an administrator sees why."
_IN_THE_REPO = f"{_NOT_SHOWN} `reconciler validate` shows any errors in the repo."


def nothing(result: T, own: Projects) -> T:
    return result


def in_status(status: v.StatusView, own: Projects) -> v.StatusView:
    attempted = status.attempted and replace(
        status.attempted, refusal=status.attempted.refusal and _IN_THE_REPO, diagnostics=()
    )
    held_back = (
        each if each.project in own else replace(each, reason=_IN_THE_REPO) for each in status.held_back
    )
    return replace(
        status, attempted=attempted, held_back=tuple(held_back), trouble=status.trouble and _NOT_SHOWN
    )


def in_overview(overview: Overview, own: Projects) -> Overview:
    return replace(overview, status=in_status(overview.status, own))


def in_jobs(jobs: Iterable[v.JobView], own: Projects) -> list[v.JobView]:
    return [each if project_of(each.job) in own else _other_job(each) for each in jobs]


def _other_job(job: v.JobView) -> v.JobView:
    if job.state == "pending":
        reason = _unquoted(job.reason)
    elif job.next_run is not None:  # that is said after the message with which its last run ended
        reason = "".join(job.reason.rpartition(NEXT_RUN)[1:]) if NEXT_RUN in job.reason else ""
    else:  # why it is stopping, "starting: MESSAGE", or the message with which it ended
        reason = job.reason.partition(":")[0] if job.state in ("running", "stopping") else ""
    return replace(job, reason=reason)


def _unquoted(text: str) -> str:
    return _SECRET.sub("a secret", _QUOTATION.sub("", text))


def in_events(events: Iterable[v.EventView], own: Projects) -> list[v.EventView]:
    return [_other_event(each) if each.job and project_of(each.job) not in own else each for each in events]


def _other_event(event: v.EventView) -> v.EventView:
    is_about_the_folder = event.type in ("start", "folder")  # why it didn't move may name a file in it
    message = event.message.partition(": ")[0] if is_about_the_folder else _unquoted(event.message)
    return replace(event, message=message)


def in_log(log: list[e.LoggedEvent], own: Projects) -> list[e.LoggedEvent]:
    return [replace(each, event=_stored_event(each.event, own)) for each in log]


def _stored_event(event: e.Event, own: Projects) -> e.Event:
    match event:
        case e.JobEvent() if project_of(event.job) in own:
            return event
        case e.Ended():
            return replace(event, message="")
        case e.Started(folder_left=cause) if cause:
            return replace(event, folder_left=shareable_cause(cause))
        case e.FolderMeasured():
            return replace(event, stays=shareable_cause(event.stays))
    return event


def in_explanation(
    found: v.JobExplanation | v.NodeExplanation, own: Projects
) -> v.JobExplanation | v.NodeExplanation:
    found = replace(found, events=tuple(in_events(found.events, own)))
    if isinstance(found, v.NodeExplanation):
        return replace(found, hook_output="", checks=tuple(replace(x, output="") for x in found.checks))
    if (project := project_of(found.job.job)) in own:
        return found
    held_back = found.held_back and f"the project {project} is held back at its last good jobs"
    return replace(found, job=_other_job(found.job), suggestions=(), held_back=held_back)
