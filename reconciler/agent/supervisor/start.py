"""The script that an agent runs as `python -I -S start.py FOLDER`, with the run's spec on standard input."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))

    from reconciler.agent.supervisor.main import main

    main(Path(sys.argv[1]))
