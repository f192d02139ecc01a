"""The detached process that watches over one replica or hook. It imports only the standard library.

It and the agent share nothing but the files of one run's folder, so either may die at any time.
"""
