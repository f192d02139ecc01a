"""The supervisor: a detached process that runs one replica or hook. It imports only the standard library.

It shares nothing with the agent but the files of one run's folder, so either may die at any time. An upgrade
replaces these modules under running processes, so these must stay:

- the path of `start.py`, the keys of the spec that it reads, and the messages of `fork_server`: an old agent that loses
  its fork server starts the new one;
- the path of `start_exec.py`, and the keys and frames that it reads: old supervisors go on starting it;
- the names that `container` and `source` define and use, which 0.1.0 imports late.
"""
