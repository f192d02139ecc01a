"""The planner: one pure step from the desired and the observed state to events, and queries on what it knows."""
