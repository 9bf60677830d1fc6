"""SWF logs through the real queue, on logs small enough to work out by hand."""

import gzip
import json
from random import Random

import pytest

from ringyard.cli.main import run
from ringyard.replay.simulation.queueing import ORDERS, start_times
from ringyard.replay.swf import Job, Log, read_swf


def line(submitted, run, processors, estimate=-1, user=1, requested=-1, status=1):
    return f"1 {submitted} -1 {run} {processors} -1 -1 {requested} {estimate} -1 {status} {user} 1 -1 -1 -1 -1 -1\n"


@pytest.fixture
def log(tmp_path):
    def write(*lines, header="; MaxNodes: 2\n; MaxProcs: 4\n"):
        (path := tmp_path / "log.swf").write_text(header + "".join(lines))
        return path

    return write


def starts(order, *jobs):
    return start_times(Log(4, [Job(*job) for job in jobs], []), ORDERS[order])


def test_easy_backfills_only_what_ends_in_time_or_uses_spare_processors():
    running, blocked = (0, 100, 2, 100, 1), (1, 50, 3, 50, 1)
    too_long, in_time, spare = (2, 10, 2, 200, 1), (3, 10, 2, 20, 1), (4, 500, 1, 500, 1)
    assert starts("easy", running, blocked, too_long, in_time, spare) == [0, 100, 150, 3, 13]


def test_the_own_order_lets_a_tenant_with_less_go_first_but_not_ahead_of_one_who_starves():
    def jobs(blocker_seconds):
        return (0, 10**6, 2, 10**6, 1), (0, blocker_seconds, 2, blocker_seconds, 3), (1, 9, 2, 9, 1), (2, 9, 2, 9, 2)

    assert starts("easy", *jobs(100))[2:] == [100, 109]
    assert starts("fair", *jobs(100))[2:] == [109, 100]
    assert starts("fair", *jobs(100_000))[2:] == [100_000, 100_009]


def textbook_easy(jobs, processors):
    """Written apart from the queue."""
    starts, now = {}, 0

    def running():
        return [at for at, start in starts.items() if start + jobs[at].run_seconds > now]

    def free(at_time=0):
        return processors - sum(
            jobs[at].processors for at in running() if starts[at] + jobs[at].estimate_seconds > at_time
        )

    while len(starts) < len(jobs):
        head = None
        for at, job in enumerate(jobs):
            if at in starts or job.submitted_at > now:
                continue
            if head is None and job.processors > free():
                head, ends = job, (starts[each] + jobs[each].estimate_seconds for each in running())
                shadow = min(end for end in ends if free(end) >= job.processors)
            elif job.processors <= free() and (
                head is None or now + job.estimate_seconds <= shadow or job.processors <= free(shadow) - head.processors
            ):
                starts[at] = now
        moments = [job.submitted_at for job in jobs] + [starts[at] + jobs[at].run_seconds for at in running()]
        now = min(moment for moment in moments if moment > now)
    return [starts[at] for at in range(len(jobs))]


@pytest.mark.parametrize("seed", range(3))
def test_easy_starts_every_job_when_the_textbook_does_and_no_order_overbooks(seed):
    chance, jobs = Random(seed), []
    for at in sorted(chance.sample(range(6000), 80)):
        run_seconds = chance.randint(1, 300)
        jobs.append(Job(at, run_seconds, chance.choice([1, 2, 3, 8, 16]), run_seconds * chance.randint(1, 4), at % 5))
    assert start_times(Log(16, jobs, []), ORDERS["easy"]) == textbook_easy(jobs, 16)
    spans = list(zip(start_times(Log(16, jobs, []), ORDERS["fair"]), jobs, strict=True))
    for now, own in spans:
        assert now >= own.submitted_at
        assert sum(job.processors for start, job in spans if start <= now < start + job.run_seconds) <= 16


def test_the_report(log, capsys):
    path = log(line(0, 100, 4, 100), line(20, 5, 4, 60, user=2))
    assert run(["replay", "--simulate", str(path), "-o", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["jobs"], report["tenants"], report["utilisation_percent"]) == (2, 2, 100)
    assert (report["mean_bounded_slowdown"], report["longest_wait_seconds"]) == ((1 + 85 / 10) / 2, 80)
    assert run(["replay", "--simulate", str(path), "--load", "2"]) == 0
    assert "longest 0:01:30" in capsys.readouterr().out
    assert run(["replay", "--simulate", str(path), "--processors", "8"]) == 0
    assert "longest 0:00:00" in capsys.readouterr().out


def test_what_is_left_out_or_changed_is_counted(log):
    lines = line(9, 50.5, 1, requested=2), line(5, 90, 1, 60), line(6, 0, 1), line(7, 1, 5), line(8, 1, 1, status=2)
    read = read_swf(path := log(*lines))
    assert (read.processors, read.jobs) == (4, [Job(5, 60, 1, 60, 1), Job(9, 50.5, 2, None, 1)])
    assert [note[-4:] for note in read.notes] == [": 1."] * 5
    path.write_bytes(gzip.compress(path.read_text().replace("\n", "\r\n\r\n").replace(" -1", "\t-1").encode("utf-16")))
    assert read_swf(path) == read


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (line(0, 1, 1), [], "no header line such as '; MaxProcs: 128'"),
        ("; MaxProcs: 4\n", [], "has no jobs"),
        ("; MaxProcs: 4\n1 2 3\n", [], "line 2: has 3 of a job's 18 fields"),
        (line(0, "nan", 1), [], "line 1, field 4 (run time): 'nan' is not a number"),
        (line(0, 1, 1.5), [], "field 5 (allocated processors): '1.5' is not a whole number"),
        (line(0, 1, 8), ["--processors", "4"], "none of its 1 jobs both ran and fits 4 processors"),
        ("", ["--order", "fifo"], "--order: 'fifo'"),
        ("", ["--load", "nan"], "--load: must be from"),
        ("", ["--shards", "2"], "--shards: has no effect on an SWF log"),
        ("", ["--format", "csv", "--order", "easy"], "--order: needs an SWF log"),
    ],
)
def test_a_fault_is_named(log, capsys, text, options, cause):
    assert run(["replay", "--simulate", str(log(text, header="")), *options]) == 2
    assert cause in capsys.readouterr().err
