"""The script that an agent runs as `python -I -S start.py --fork-server STATE_FOLDER`; the folder is there for `ps`.

An agent of release 0.1 runs it for each run, as `start.py RUN_FOLDER`, with the run's spec on standard input.
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    if os.fork():  # so that nothing below is the agent's descendant
        os._exit(0)
    sys.path.append(str(Path(__file__).parents[3]))

    from reconciler.agent.supervisor import fork_server
    from reconciler.agent.supervisor.main import main

    if sys.argv[1] == fork_server.FLAG:
        fork_server.fork_on_request()
    main()
