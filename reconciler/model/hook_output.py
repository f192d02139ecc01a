"""What is kept of the output of a hook or health check that has failed."""

import re

OUTPUT_CHARACTERS = 4000

_INNER_BAR = re.compile(r"\n(?:\r[^\n]*?)?\x1b\[A")  # down a line, a frame, and up again
_DEEPEST_BAR = 8


def kept_output(output: str) -> str:
    """Its end. If it is too long, the frames of progress bars that were overwritten go first.

    Frames are dropped whole and the rest is left as it is, so that a secret can still be found in it.
    """
    if len(output) > OUTPUT_CHARACTERS:
        for _ in range(_DEEPEST_BAR):
            output = _INNER_BAR.sub("\r", output)
        output = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in output.split("\n"))
    return output[-OUTPUT_CHARACTERS:]
