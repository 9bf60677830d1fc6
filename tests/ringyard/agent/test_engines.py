import os

import pytest

from ringyard.agent.engines import Engine, parse_images, parse_stats, was_out_of_memory
from ringyard.agent.job_folder import Limits


@pytest.mark.parametrize(
    ("text", "used"),
    [
        ("150.25%;1.5GiB / 7.6GiB\n", (1.5025, 3 * 2**29)),
        ("0.00%;3.092MB / 16.7GB\n", (0, 3_092_000)),
        ("\x1b[2J\x1b[H2.00%;512kB / 1GB\n", (0.02, 512_000)),
        ("--;-- / --\n", None),
        ("Error response from daemon: No such container\n", None),
    ],
)
def test_each_engines_figures(text, used):
    assert parse_stats(text) == used


def test_an_out_of_memory_kill_is_known_from_the_engine_or_from_the_kernel():
    group = "/machine.slice/libpod-b3366a6d.scope/container"
    log = f"[63.07] oom-kill:constraint=CONSTRAINT_MEMCG,oom_memcg={group},task_memcg={group},task=dd,pid=1122,uid=0\n"
    ends = ("true 0a1b\n", "false b3366a6d\n", "false 0a1b\n", "")
    assert [was_out_of_memory(end, log) for end in ends] == [True, True, False, False]


def test_images_go_by_the_names_that_people_write():
    listed = "docker.io/library/redis:latest\n<none>:<none>\nlocalhost/ringyard-build:0a\nquay.io/a/b:1\n"
    assert parse_images(listed) == ["redis:latest", "redis", "docker.io/library/redis:latest", "quay.io/a/b:1"]


def test_limits_stay_within_what_docker_takes():
    least, most = (Engine("docker").update("c", limits) for limits in (Limits(0.001, 1), Limits(10_000)))
    assert least == ["docker", "update", "--cpus=0.01", "--memory=6291456b", "--memory-swap=6291456b", "c"]
    assert most == ["docker", "update", f"--cpus={os.cpu_count()}", "c"]


def test_only_podman_takes_a_name_for_a_path():
    names = ("docker-archive:/root/secret.tar", "dir:etc", "oci:x", "docker:dind", "dir", "example.org/dir:1")
    assert [Engine("podman").reads_from_host(name) for name in names] == [True, True, True, False, False, False]
    assert not Engine("docker").reads_from_host("dir:etc")
