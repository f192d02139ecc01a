"""The `reconciler` command, but that it estimates no start.

It runs in the interpreter of whichever `reconciler` is being timed, so it imports nothing of the benchmarks.
"""

import sys
from math import inf

from reconciler.cli.main import main
from reconciler.model.plan import StartEstimate
from reconciler.reports.estimates.estimator import Estimator

if __name__ == "__main__":
    Estimator.starts = lambda self, job_ids: dict.fromkeys(job_ids, StartEstimate(None, None, None))
    Estimator.likely = lambda self, job_ids: dict.fromkeys(job_ids, inf)
    sys.exit(main())
