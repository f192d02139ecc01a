"""Makes a cluster repo from a snapshot, a list of Kubernetes nodes or a listing of pools.

Each format has a module that reads it into a `survey.Survey`, and `layout` writes a survey as files.
"""
