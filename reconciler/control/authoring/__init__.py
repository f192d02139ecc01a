"""Writes and checks a repo. Nothing here touches a cluster."""
