"""Inside a job: `exec`, `port-forward`, `cp` and `run -it`, as plain functions over a `Service`."""
