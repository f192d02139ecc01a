"""What `logs` shows, for a name and the flags that were given."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from reconciler.control.inspecting import reads
from reconciler.control.inspecting.following import Follower, Notice, Output, labelled
from reconciler.control.inspecting.logs import read_logs
from reconciler.control.inspecting.waiting_news import WaitingNews
from reconciler.control.service import Reader, Service
from reconciler.model.errors import ReconcilerError
from reconciler.model.people import Forbidden
from reconciler.model.views import JobProgress
from reconciler.wire.outage import Outage


def output_of(
    service: Service, name: str, attempt: int | None, rank: int, tail: int | None, *, follow: bool
) -> Iterator[Output | Notice]:
    reader, jobs = service.reader(), []
    try:
        jobs = reader.read(reads.job_progress, name)
    except Outage:
        raise
    except ReconcilerError:
        pass  # a job's output outlives it, and `read_logs` says what is wrong with any other name
    if len(jobs) > 1 and follow:
        if attempt:
            raise ReconcilerError("--attempt goes with -f only for one job", "Name a job of the matrix.")
        return labelled(iter(Follower(service, name, replica=rank, tail=tail)))
    if len(jobs) > 1:
        return labelled(_of_each(reader, jobs, attempt, rank, tail))
    job, is_pending = (jobs[0].job, jobs[0].state == "pending") if jobs else (name, False)
    return _of_one(service, job, attempt, rank, tail, follow=follow, is_pending=is_pending)


def _of_one(
    service: Service,
    job: str,
    attempt: int | None,
    rank: int,
    tail: int | None,
    *,
    follow: bool,
    is_pending: bool,
) -> Iterator[Output | Notice]:
    pieces = read_logs(service.reader(), job, attempt, rank, follow=follow, tail=tail)
    news = WaitingNews(service) if is_pending else None
    try:
        while True:
            if data := next(pieces):
                news = None
                yield Output(job, data)
            elif news and news.is_due:
                yield from (Notice(job, text) for text in news.of(job))
                with suppress(ReconcilerError):  # the next piece of output says why
                    news = (
                        news if service.reader().read(reads.job_progress, job)[0].state == "pending" else None
                    )
    except StopIteration as end:
        number = end.value
    if follow:
        with suppress(ReconcilerError):  # the output is whole all the same
            yield Notice(job, service.reader().read(reads.ending, job, number))


def _of_each(
    reader: Reader, jobs: Sequence[JobProgress], attempt: int | None, rank: int, tail: int | None
) -> Iterator[Output | Notice]:
    started = [job.job for job in jobs if job.attempt >= (attempt or 1)]
    if not started:
        raise ReconcilerError("no job of the matrix has got that far", "`reconciler jobs` says why.")
    for job in started:
        try:
            yield from (
                Output(job, each) for each in read_logs(reader, job, attempt, rank, follow=False, tail=tail)
            )
        except (Outage, Forbidden):
            raise
        except ReconcilerError as error:
            yield Notice(job, f"its output can't be read: {error.message}")
