from chaos.lab.logs import LogTail, errors_in

AT = "2026-01-01 00:00:00,000"
TRACEBACK = 'Traceback (most recent call last):\n  File "x.py", line 1\nKeyError: 1\n'


def test_errors_and_tracebacks_are_found_unless_they_are_expected():
    log = f"{AT} INFO no ERROR here\n{AT} ERROR disk full\n{AT} ERROR a job failed\n{TRACEBACK}{AT} WARNING late\n"
    assert list(errors_in(log)) == [f"{AT} ERROR disk full", f"{AT} ERROR a job failed ... KeyError: 1"]
    assert list(errors_in(log, ["disk full", "a job"])) == [f"{AT} ERROR a job failed ... KeyError: 1"]
    assert list(errors_in(f"{AT} INFO ready\n{TRACEBACK}")) == [f"{AT} INFO ready ... KeyError: 1"]


def test_a_tail_gives_each_new_line_once_and_whole(tmp_path):
    (path := tmp_path / "log").write_text("old\n")
    tail = LogTail(path)
    path.write_text("old\nnew\nhal")
    assert tail.read() == "new\n"
    path.write_text("old\nnew\nhalf\n")
    assert [tail.read(), tail.read()] == ["half\n", ""]
