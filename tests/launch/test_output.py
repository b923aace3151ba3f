import os
import tty

import pytest

from tf_dtensor_rewrite.launch import output
from tf_dtensor_rewrite.launch.output import Relay


def relayed(chunks, ends):
    reader, writer = ends
    relay = Relay("a", writer)
    for chunk in chunks:
        relay.write(chunk)
    relay.close()
    os.write(writer, b"$")
    shown = b""
    while not shown.endswith(b"$"):
        shown += os.read(reader, 4096)
    for end in ends:
        os.close(end)
    return shown[:-1]


@pytest.mark.parametrize(
    ("chunks", "want"),
    [
        ([b"loss 2", b".5\n\nend"], b"[a] loss 2.5\n[a] \n[a] end\n"),
        ([b"\xff\xfe \xc3", b"\xa9\n"], b"[a] \xff\xfe \xc3\xa9\n"),
        ([b"one\r", b"\ntwo\r\n"], b"[a] one\n[a] two\n"),
        ([b"\r1/3", b"\r2/3", b"\r3/3\n"], b"[a] 3/3\n"),
        ([b"1/3\r", b"2/3\r"], b"[a] 2/3\n"),
        ([b"\r1/3", b"\b\b\b", b"\r", b"2/3", b"\b\b\b\r3/3", b"\n"], b"[a] 3/3\n"),
    ],
)
def test_a_file_gets_whole_lines_and_the_last_state_of_a_bar(chunks, want):
    assert relayed(chunks, os.pipe()) == want


def test_a_file_gets_a_slow_bar_now_and_then(monkeypatch):
    monkeypatch.setattr(output, "_BAR_SECONDS", 0)
    shown = relayed([b"load", b"ing\n\r1/2", b"\r2/2\n"], os.pipe())
    assert shown == b"[a] loading\n[a] 1/2\n[a] 2/2\n"


def test_a_terminal_gets_each_state_of_a_bar_in_one_row():
    ends = os.openpty()
    tty.setraw(ends[1])
    rows = relayed([b"\r1/2", b"\r2/2", b"\n"], ends).split(b"\r\x1b[K")
    assert rows == [b"", b"\x1b[?7l[a] 1/2\x1b[?7h", b"\x1b[?7l[a] 2/2\x1b[?7h", b"[a] 2/2\n"]
