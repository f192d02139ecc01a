"""Masking, for every way in which a log can be cut into pieces."""

import json
from random import Random
from types import SimpleNamespace

import pytest

from reconciler.agent.supervisor import logs
from reconciler.control.inspecting.masking import masked_hook_output, masked_log
from reconciler.model.secret_mask import SecretMask, fingerprints
from reconciler.reports.terminal_text import terminal_text
from reconciler.wire.logs import LogChunk

SECRET = "hf_abcdefghij"


def mask_of(*values):
    return SecretMask(set().union(*map(fingerprints, values)))


def backend(folder, *, running):
    """Real log files, of a replica that runs or has ended."""
    return SimpleNamespace(
        read_log=lambda job, attempt, rank, offset: LogChunk(*logs.read(folder, offset)),
        secret_mask=lambda project: mask_of(SECRET),
        observe=lambda: SimpleNamespace(is_running=lambda *_: running),
    )


def read_on(source, offset):
    data = b""
    while piece := masked_log(source, "p/j", 1, 0, offset):
        data, offset = data + piece, piece.next_offset
    return data, offset


@pytest.mark.parametrize(
    ("values", "printed", "shown"),
    [
        (
            ["{\n  first line\r\n  second\n}"],
            "> {\n> first line\n> second\n}",
            "> {\n> **********\n> ******\n}",
        ),
        (["abcdef", "defghi"], "abcdefghi abcde", "********* abcde"),
        (["abab"], "xababab", "x******"),
        (['p"é\\'], json.dumps('p"é\\'), '"***********"'),
        (["two   words"], "two words", "*********"),
        (["1"], "step 1", "step 1"),
    ],
)
def test_every_line_of_a_value_is_covered(values, printed, shown):
    assert mask_of(*values).cover_text(printed) == shown


def test_a_value_that_is_partly_coloured_is_covered_and_the_colours_are_kept(tmp_path):
    red, plain = "\x1b[01;31m\x1b[K", "\x1b[m\x1b[K"
    line = f"{red}key{plain}={red}%s{plain}%s{red}%s{plain} ok\n"
    printed, shown = line % (SECRET[:3], SECRET[3:-1], SECRET[-1]) * 2, line % ("***", "*" * 9, "*") * 2
    (tmp_path / "0.log").write_text(printed)
    source = backend(tmp_path, running=False)
    assert read_on(source, 0) == (shown.encode(), len(printed))
    assert terminal_text(masked_hook_output(source, printed)).splitlines() == [f"key={'*' * 13} ok"] * 2


BROKEN_UP = {
    "colours": "".join(f"\x1b[38;2;255;{at};0m{each}\x1b[0m" for at, each in enumerate(SECRET)),
    "tput sgr0": "hf_ab\x1b(B\x1b[mcdefghij",
    "modes": "h\x1b[?25lf_abc\x1b[2 qdef\x1b[Jgh\x1b=ij",
    "a link and a title": "hf_\x1b]8;;http://a\x1b\\abcd\x1b]8;;\x1b\\ef\x1b]0;title\x07ghij",
    "a device's string": "hf_ab\x1bP+q544e\x1b\\cdefghij",
    "controls": "hf\0_a\x07b\x0fcd\x7fe\u009b1mfg\u200bhij",
    "overstrike": "".join(f"{each}\b{each}" for each in SECRET),
    "a correction": "hf_abcdXé\b\b\x1b[Kefghij",
    "a move back": "hf_abcdXX\x1b[2Defghij",
    "a column": "hf_abcd\x1b[12Gefghij",
}


@pytest.mark.parametrize("broken_up", BROKEN_UP.values(), ids=BROKEN_UP)
def test_a_value_that_codes_break_up_is_covered_however_it_is_read(tmp_path, broken_up):
    printed = f"key={broken_up} ok\n".encode()
    whole = mask_of(SECRET).cover(printed)
    assert whole.startswith(b"key=") and whole.endswith(b" ok\n") and whole.count(b"*") >= len(SECRET)
    shown, offset = b"", 0
    for end in range(len(printed) + 1):
        (tmp_path / "0.log").write_bytes(printed[:end])
        more, offset = read_on(backend(tmp_path, running=True), offset)
        shown += more
    assert shown == whole
    for border in range(1, len(printed)):
        (tmp_path / "0.log").write_bytes(printed[:border])
        (tmp_path / f"{border}.log").write_bytes(printed[border:])
        assert read_on(backend(tmp_path, running=False), 0) == (whole, len(printed))
        (tmp_path / f"{border}.log").unlink()


def test_no_terminal_shows_a_value_that_the_cursor_draws_in_parts():
    detours = [
        "\x1b7\x1b[3;1Hstatus\x1b8",
        "\n50%|██\x1b[A\x1b[{column}G",
        "\r\x1b[{left}C",
        "|\b/\b",
        "??\x1b[2D\x1b[2P",
        "\x1b[2;{column}H",
        "\x1b[1m",
    ]
    for seed in range(60):
        random, printed = Random(seed), "one\né: "
        for column, each in enumerate(SECRET, 5):
            printed += each + random.choice([*detours, "", ""]).format(column=column, left=column - 1)
        printed += "\x1b[K\n\n\n"
        assert SECRET in terminal_text(printed)
        assert f"one\né: {'*' * len(SECRET)}" in terminal_text(mask_of(SECRET).cover_text(printed)), seed


def test_progress_bars_are_neither_changed_nor_held_back(tmp_path):
    printed = "\rhf outer 1%|█" + "".join(f"\n\r inner {at}%|█\x1b[A" for at in range(100))
    (tmp_path / "0.log").write_text(printed)
    assert read_on(backend(tmp_path, running=True), 0)[0].decode() == printed


@pytest.mark.parametrize("size", [9, 25])
def test_no_offset_or_border_shows_a_part(tmp_path, size):
    printed = f"a {SECRET}{SECRET} hf_x\n{SECRET} hf_abc".encode()
    shown = printed.replace(SECRET.encode(), b"*" * len(SECRET))
    for start in range(0, len(printed), size):
        (tmp_path / f"{start}.log").write_bytes(printed[start : start + size])
    for offset in range(len(printed)):
        assert read_on(backend(tmp_path, running=False), offset) == (shown[offset:], len(printed))


def test_a_value_that_is_written_byte_by_byte_is_held_back(tmp_path):
    printed, shown, offset = f"key {SECRET} hf\n".encode(), b"", 0
    for end in range(len(printed) + 1):
        (tmp_path / "0.log").write_bytes(printed[:end])
        more, offset = read_on(backend(tmp_path, running=True), offset)
        shown += more
    assert shown == b"key ************* hf\n"


def test_what_a_cut_leaves_of_a_value_is_covered(tmp_path):
    (tmp_path / "0.log").write_text(f"one {SECRET[:9]}")
    (tmp_path / "500.log").write_text(f"{SECRET[3:]}\ntwo")
    source = backend(tmp_path, running=True)
    notice = b"\n[reconciler: 487 bytes of output were dropped]\n"
    assert read_on(source, 0) == (b"one *********" + notice + b"**********\ntwo", 514)
    assert masked_hook_output(source, f"{SECRET[3:]}\n".ljust(4000)).strip() == "*" * 10
    coloured = BROKEN_UP["colours"]
    assert set(terminal_text(masked_hook_output(source, f"{coloured[25:]}\n".ljust(4000)))) == {"*"}


@pytest.mark.parametrize(
    "printed",
    [r"""'p@ss"w'\''ord/é-123'""", r"""b'p@ss"w\'ord/\xc3\xa9-123'""", r'''"p@ss\"w'ord/é-123"'''],
)
def test_a_value_is_found_as_a_shell_and_others_quote_it(printed):
    mask = SecretMask(fingerprints("p@ss\"w'ord/é-123"))
    assert "123" not in mask.cover_text(printed)
