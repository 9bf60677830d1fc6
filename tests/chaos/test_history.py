import io

import pytest

from chaos.checker import check
from chaos.history import NotAHistory, Recorder, parse


def read(data):
    return parse(io.BytesIO(data))


def test_what_is_written_as_the_run_goes_is_the_saved_form(script):
    sink = io.BytesIO()
    recorder = Recorder({"seed": 1}, lambda: 0.0, sink)
    for event in script.whole_run().events:
        recorder.add(event)
    assert read(sink.getvalue()).events == script.events
    assert recorder.close().to_bytes() == sink.getvalue()
    assert read(sink.getvalue()) == script.history


def test_times_differ_even_when_the_clock_stands_still():
    recorder = Recorder({}, lambda: 5.0)
    assert [recorder.now() for _ in range(3)] == [1, 2, 3]


def test_a_history_cut_anywhere_is_unknown(script):
    data = script.whole_run().history.to_bytes().rstrip()
    assert check(read(data)).verdict == "valid"
    lengths = [*range(100), *range(100, len(data), 13), *range(len(data) - 100, len(data))]
    assert {check(read(data[:length])).verdict for length in lengths} == {"unknown"}


@pytest.mark.parametrize(
    ("spoil", "damage"),
    [
        (lambda lines: lines[:5] + lines[6:], "its end marker counts"),
        (lambda lines: [*lines[:5], b'{"type": "operation"}', *lines[6:]], "line 6 is cut short or damaged"),
        (lambda lines: [*lines[:5], b"\xff\x00", *lines[6:]], "line 6 is cut short or damaged"),
        (lambda lines: lines + lines, "follows the end marker"),
    ],
)
def test_a_damaged_history_is_unknown_and_says_where(script, spoil, damage):
    judgement = check(parse(spoil(script.whole_run().history.to_bytes().splitlines())))
    assert judgement.verdict == "unknown"
    assert damage in judgement.doubts[0]


def test_a_history_survives_an_editor_on_windows(script):
    data = script.whole_run().history.to_bytes()
    assert read(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n") == script.history


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"name,cpu\nh1,4\n", "does not begin with the header"),
        (b'{"type":"header","format":2}\n', "format 2, but this release reads only format 1"),
        ('{"type":"header","format":1}\n'.encode("utf-16"), "UTF-8"),
    ],
)
def test_another_kind_of_file_is_refused(data, cause):
    with pytest.raises(NotAHistory, match=cause):
        read(data)
