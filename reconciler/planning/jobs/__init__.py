"""The part of a step that starts, stops and ends jobs."""
