"""The commands that reach into a job."""
