"""Changes to a cluster repo: checked before they are written, and touching nothing else."""
