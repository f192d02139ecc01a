"""The part of a step that moves each node toward what the repo wants of it."""
