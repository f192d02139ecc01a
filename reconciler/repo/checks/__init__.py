"""Checks that need the whole repo resolved."""
