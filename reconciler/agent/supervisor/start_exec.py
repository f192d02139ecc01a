"""The script that a supervisor runs for each command of `reconciler exec`. See `exec_command`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))

    from reconciler.agent.supervisor.exec_command import main

    main()
