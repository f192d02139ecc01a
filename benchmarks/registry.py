"""Every benchmark. One is a function that takes a `Bench` and yields `Row`s; it is imported only to be run."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    function: str  # module:name
    about: str
    default: bool = True


BENCHMARKS = {
    "nomad": Benchmark("nomad:run", "plan one wide job, beside `nomad job plan`"),
    "large-repo": Benchmark("large_repo:run", "plan 50,000 jobs, beside PyYAML reading them"),
    "validate": Benchmark("startup:run", "validate the example, beside importing its libraries"),
    "rollout": Benchmark("scaling:rollout", "a policy change on busy nodes, beside a tenth of it"),
    "reclaim": Benchmark("scaling:reclaim", "a gang that reclaims, beside a tenth of it"),
    "no-fit": Benchmark("scaling:no_fit", "a gang that can never fit, beside a tenth of it"),
    "serve": Benchmark("serve:run", "from a commit to its job's start, with 1,000 agents"),
}
