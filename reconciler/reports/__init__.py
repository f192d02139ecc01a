"""Explains, lists, forecasts and adds up what the planner decides. Nothing here changes a cluster."""
