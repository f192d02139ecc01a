"""The pure step from desired and observed state to decisions, and forecasts built on it."""
