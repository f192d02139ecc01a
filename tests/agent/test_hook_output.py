"""What is kept of a failed hook's or check's output."""

import pytest

from reconciler.agent.check_schedule import CheckEnd, CheckSchedule
from reconciler.agent.supervisor import logs
from reconciler.model.hook_output import OUTPUT_CHARACTERS, kept_output
from reconciler.reports.terminal_text import terminal_text
from tests.agent.test_check_schedule import Machine, follow


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_progress_bar_pushes_no_line_out(depth):
    inner = "\n" * depth + "\r  5%|█  | inner" + "\x1b[A" * depth
    frames = "".join(f"{inner}\router {at}/2000" for at in range(2001))
    schedule = CheckSchedule()
    follow(schedule, Machine(CheckEnd("exited 1", f"no driver\r\n{frames}\ngiving up\r\n")), range(2))
    assert terminal_text(schedule.results[0].output).splitlines() == [
        "no driver",
        "outer 2000/2000",
        "giving up",
    ]


def test_short_output_is_kept_as_it_is_and_long_output_loses_its_beginning():
    assert kept_output("token\rok\n") == "token\rok\n"
    assert kept_output("line\n" * 1000 + "end") == ("line\n" * 1000 + "end")[-OUTPUT_CHARACTERS:]


def test_the_tail_of_a_log_begins_with_a_whole_line_if_it_has_one(tmp_path):
    (tmp_path / "0.log").write_text("key=secret\nlast line\n")
    assert [logs.tail(tmp_path, size) for size in (99, 14, 5)] == [
        "key=secret\nlast line\n",
        "last line\n",
        "line\n",
    ]
