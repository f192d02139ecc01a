import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.model import quantities as q
from reconciler.model.errors import BadValue


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (q.parse_size, "16Gi", 16 << 30),
        (q.parse_size, "16 GiB", 16 << 30),
        (q.parse_size, "1.5Ti", 3 << 39),
        (q.parse_size, "16G", 16 * 10**9),
        (q.parse_size, "16GB", 16 * 10**9),
        (q.parse_size, "16gb", 16 * 10**9),
        (q.parse_size, "2K", 2000),
        (q.parse_cpu, "2", 2000),
        (q.parse_cpu, "0.5", 500),
        (q.parse_cpu, "500m", 500),
        (q.parse_cpu, "0.0001", 1),
        (q.parse_duration, "90s", 90),
        (q.parse_duration, "1h30m", 5400),
        (q.parse_duration, "2d", 172800),
        (q.parse_duration, "250ms", 0.25),
        (q.parse_duration, "0", 0),
        (q.parse_percent, "46%", 460_000),
        (q.parse_percent, "0.5%", 5000),
        (q.parse_percent, "30", 300_000),
    ],
)
def test_parse(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize("parse", [q.parse_size, q.parse_cpu, q.parse_duration, q.parse_percent])
@pytest.mark.parametrize("text", ["", "-1", "1,5", "1e3", "nan", "٣", "1 1", "9" * 29, "9" * 5000, "1x"])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(BadValue):
        parse(text)


@pytest.mark.parametrize(
    ("parse", "text"), [(q.parse_size, "512m"), (q.parse_duration, "30"), (q.parse_percent, "0.5")]
)
def test_what_could_mean_two_things_is_refused(parse, text):
    with pytest.raises(BadValue):
        parse(text)


def test_format():
    sizes = (0, 80 << 30, 3 << 29, 16 * 10**9, 1 << 40, 1001)
    assert [q.format_size(size) for size in sizes] == ["0", "80Gi", "1.5Gi", "16G", "1Ti", "1001"]
    assert [q.format_cpu(cpu) for cpu in (0, 500, 100_000)] == ["0", "0.5", "100"]
    assert [q.format_duration(time) for time in (0, 5400, 86410.5)] == ["0s", "1h30m", "1d10.5s"]
    assert q.format_percent(460_000) == "46%"


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**40), st.sampled_from([1, 1000, 1024, 1 << 20]), st.floats(1e-6, 1e9))
def test_what_is_formatted_parses_back(number, scale, seconds):
    number *= scale
    assert q.parse_size(q.format_size(number)) == number
    assert q.parse_cpu(q.format_cpu(number)) == number
    assert q.parse_percent(q.format_percent(number)) == number
    assert q.parse_duration(q.format_duration(seconds)) == seconds
