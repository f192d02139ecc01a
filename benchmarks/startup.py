"""`validate` on the example, beside importing the libraries that it can't do without."""

from collections.abc import Iterator

from benchmarks.bench import HERE, Bench, check
from benchmarks.rows import Cost, Row, as_long, median_cost

EXAMPLE = HERE.parent / "examples" / "cluster-repo"
IMPORTS = "import pydantic, yaml, typer"


def run(bench: Bench) -> Iterator[Row]:
    def validate() -> Cost:
        ran = bench.run(bench.reconciler, "validate", EXAMPLE)
        check(b"Valid: " in ran.output, f"validate printed {ran.output!r}")
        return ran.cost

    def imports() -> Cost:
        return bench.run(bench.python, "-c", IMPORTS).cost

    turns = [bench.medians(validate, imports) for _ in range(bench.sized(5))]  # short runs are noisy
    ours, peer = map(median_cost, zip(*turns, strict=True))
    yield as_long("`validate` on the example, no cache", ours, f"`{IMPORTS}`", peer, must=2, aim=1.3)
