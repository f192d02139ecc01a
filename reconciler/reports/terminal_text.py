"""A hook's output as a terminal would leave it: with no escape codes, and only the last state of a progress bar."""

from contextlib import suppress

_COLUMNS = 1000


def terminal_text(output: str) -> str:
    """For a few thousand characters. A job's output is drawn by the browser, where that costs the server nothing."""
    if output.replace("\n", "").isprintable():
        return output
    import pyte

    screen = pyte.Screen(_COLUMNS, output.count("\n") + len(output) // _COLUMNS + 2)
    screen.set_mode(pyte.modes.LNM)  # a line feed also returns the cursor
    stream = pyte.Stream(screen)
    for character in output:
        with suppress(
            TypeError, ValueError, IndexError, UnboundLocalError
        ):  # pyte's answers to malformed codes
            stream.feed(character)
    rows = (screen.buffer[at] for at in range(screen.lines))
    lines = ("".join(row[at].data for at in range(max(row, default=-1) + 1)).rstrip() for row in rows)
    return "\n".join(lines).rstrip()
