"""A cluster repo from what exists: a snapshot, Kubernetes nodes or a listing of pools."""
