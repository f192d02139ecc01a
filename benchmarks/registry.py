"""Every benchmark. One is a function that takes a `Bench` and yields `Row`s; it is imported only to be run."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    function: str  # module:name
    about: str
    default: bool = True


BENCHMARKS = {
    "nomad": Benchmark("nomad:run", "plan one wide job, beside `nomad job plan`"),
    "kube-scheduler": Benchmark("kube_scheduler:run", "the planner for each job, beside kube-scheduler"),
    "large-repo": Benchmark("large_repo:run", "plan 50,000 jobs, beside PyYAML reading them"),
    "validate": Benchmark("startup:run", "validate the example, beside importing its libraries"),
    "rollout": Benchmark("scaling:rollout", "a policy change on busy nodes, beside a tenth of it"),
    "reclaim": Benchmark("scaling:reclaim", "a gang that reclaims, beside a tenth of it"),
    "no-fit": Benchmark("scaling:no_fit", "a gang that can never fit, beside a tenth of it"),
    "rollout-queue": Benchmark("queues:rollout", "a policy change with a long queue, beside a tenth of it"),
    "backlog": Benchmark("queues:backlog", "simulate with a standing backlog, beside a tenth of it"),
    "history": Benchmark("history:run", "usage and events after 100,000 jobs, beside a tenth of them"),
    "use-history": Benchmark("use_history:run", "the history of use after a month of 1,000 nodes"),
    "estimate-cost": Benchmark("estimate_cost:run", "a plan with a long queue, beside one without estimates"),
    "serve": Benchmark("serve:run", "from a commit to its job's start, with 1,000 agents"),
    "slurm": Benchmark(
        "slurm:run", "`run` and short jobs on real agents, beside Slurm; needs --slurm", False
    ),
    "move": Benchmark("folder_move:run", "move a 2 GB working folder between two real agents", False),
    "at-rest": Benchmark("planner:at_rest", "the planner, with 50,000 jobs and nothing to do", False),
    "newcomers": Benchmark("planner:newcomers", "the planner, as half of the GPUs change hands", False),
    "victims": Benchmark("victims:run", "the choice of victims, beside an exhaustive search", False),
    "kubernetes": Benchmark("kubernetes:run", "plan on a real control plane, beside kubectl", False),
    "dashboard": Benchmark("dashboard:run", "the dashboard's pages, with 5,000 nodes", False),
    "trace": Benchmark("trace:run", "plan and check all of Alibaba's trace; needs --trace", False),
    "packing": Benchmark(
        "packing:run", "GPUs allocated on that trace, beside best fit; needs --trace", False
    ),
    "sharing": Benchmark(
        "sharing:run", "the Philly trace, beside three plain policies; needs --trace", False
    ),
    "estimates": Benchmark(
        "estimates:run", "start estimates on that trace, beside two baselines; needs --trace", False
    ),
}
