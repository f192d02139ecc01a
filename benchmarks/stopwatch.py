"""Runs a command, and writes its exit status, wall time, processor time and peak memory to a file.

It is a process of its own because a child's peak memory starts at its parent's, and the harness is large.
Usage: python -I -S stopwatch.py FILE COMMAND...
"""

import os
import sys
import time

if __name__ == "__main__":
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
    wall = time.perf_counter() - began
    memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    with open(sys.argv[1], "w") as file:  # noqa: PTH123 (pathlib would add to the memory)
        print(os.waitstatus_to_exitcode(status), wall, usage.ru_utime + usage.ru_stime, memory, file=file)
