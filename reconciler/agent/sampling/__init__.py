"""Measures what a machine's GPUs and replicas really do."""
