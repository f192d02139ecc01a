"""A random repo that also has `after`, `cron`, a window and a reservation, on a calendar whose minute is 4 s."""

from msgspec.structs import replace

from reconciler.calendars import SystemCalendar
from reconciler.model.desired import Reservation
from reconciler.model.jobs import Dependency, Launch, run_hash
from reconciler.model.policy import Window
from reconciler.model.value import digest
from tests.simulation.repo import RandomRepo

PERIODS = {"*/5 * * * *": 20, "*/10 * * * *": 40, "*/15 * * * *": 60}  # in seconds
_SPEED = 15
_NAMES = ("m", "m-0", "j0", "j1", "j2")  # a job waits only for earlier ones, so there is no circle


class FastCalendar(SystemCalendar):
    def next_time(self, cron, zone, after):
        return super().next_time(cron, zone, after * _SPEED) / _SPEED


class TimedRepo(RandomRepo):
    def __init__(self, random, nodes, clock):
        self.random, self.nodes, self._clock = random, nodes, clock
        self.has_cron = True
        self._choose_window()
        self._choose_reservation()
        super().__init__(random, nodes)
        for name in ("m-0", "m-1"):
            job = replace(self._ending(super().random_job()), project="a", name=name, matrix="a/m", uid="")
            self.jobs[job.id] = job
        self.commit()

    def _ending(self, job):
        _, _, *rest = job.launch.command
        launch = Launch(("work", self.random.choice(["4", "4", "12", "28"]), *rest))
        return replace(
            job, launch=launch, run_hash=run_hash(launch, job.terms.request, job.terms.replicas, 1)
        )

    def random_job(self):
        return self._with_times(super().random_job())

    def _with_times(self, job):
        random = self.random
        earlier = [f"{project}/{name}" for name in _NAMES[: _NAMES.index(job.name)] for project in "ab"]
        known = [each for each in earlier if each in self.jobs or each.startswith("a/m")]
        parents = random.sample(known, random.choice([0, 0, 1, 1, 2]))
        after = tuple(
            Dependency(each, random.choice(["succeeded", "succeeded", "ended"])) for each in parents
        )
        if random.random() < 0.6:
            return replace(job, after=after, cron="")
        return replace(self._ending(job), after=after, cron=random.choice([*PERIODS][:2]))

    def _choose_window(self):
        windows = [None, Window("*/5 * * * *", 4), Window("*/10 * * * *", 12), Window("*/15 * * * *", 32)]
        self.window = self.random.choice(windows)

    def _choose_reservation(self):
        choice = self.random.choice
        start, gpus = self._clock() + choice([0, 20, 40]), choice([2, 3, 2 * len(self.nodes)])
        self.reservation = Reservation("r", choice("ab"), gpus, start, start + choice([32, 10**8]))

    def change_times(self):
        match self.random.choice(["window", "reservation", "job"]):
            case "window":
                self._choose_window()
            case "job" if names := sorted(key for key, job in self.jobs.items() if not job.matrix):
                job = self.jobs[self.random.choice(names)]
                timed = self._with_times(job)
                self.jobs[job.id] = replace(job, after=timed.after, cron=timed.cron)
            case _:
                self._choose_reservation()
        self.commit()

    def commit(self):
        """A valid repo names no job that it lacks."""
        super().commit()
        names, desired = {*self.jobs, *(job.matrix for job in self.jobs.values())}, self.accepted.desired
        jobs = {
            key: replace(
                job,
                after=tuple(each for each in job.after if each.job in names),
                cron=job.cron * self.has_cron,
            )
            for key, job in self.jobs.items()
        }
        pool = desired.pools["gpu"]
        pools = {"gpu": replace(pool, rollout=replace(pool.rollout, window=self.window))}
        desired = replace(desired, jobs=jobs, pools=pools, reservations={"r": self.reservation})
        self.accepted = replace(self.accepted, desired=replace(desired, content_hash=digest(desired)))
