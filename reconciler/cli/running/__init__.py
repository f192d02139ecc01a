"""The commands with which people run jobs directly."""
