"""CPU quotas, in made-up cgroup files."""

import os
import subprocess
import sys
import threading

import pytest
from support.needs import need, need_program, need_root

from syncline.runtime import cgroups, cores
from syncline.runtime.pool import Pool


def v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{group}/cpu.cfs_period_us": "100000\n"}


def v2(group, quota):
    return {f"./{group}/cpu.max": f"{quota} 100000\n"}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def host_of_64_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cgroups, "_HIERARCHIES", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", v2("", 400000), 4),
        ("0::/", v2("", "max"), 64),
        ("0::/", v2("", 250000), 2),
        ("0::/", v2("", 10000), 1),
        ("0::/", v2("", 12800000), 64),
        ("0::/pods/a:b/c", v2("pods", 800000) | v2("pods/a:b", 300000) | v2("pods/a:b/c", "max"), 3),
        ("0::/mine", v2("mine", 500000) | v2("other", 100000), 5),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/a/b\n0::/",
            v1("", -1) | v1("a", 600000) | v1("a/b", -1) | v1("x", 1),
            6,
        ),
        ("1:cpu:/docker/id", v1("", 200000), 2),
        ("1:cpu:/docker/id/job", v1("", 800000) | v1("job", 300000), 3),
        ("0::/", {"cpu.max": ""}, 64),
        ("", {}, 64),
    ],
)
def test_the_tightest_quota_above_the_process_binds(host_of_64_cores, memberships, files, expected):
    write(host_of_64_cores, files | {"memberships": f"{memberships}\n"})
    assert cores.usable_cores() == expected


def test_a_pool_keeps_within_the_quota(host_of_64_cores):
    write(host_of_64_cores, v2("", 300000) | {"memberships": "0::/\n"})
    before = set(threading.enumerate())
    pool = Pool()
    release = threading.Event()
    for _ in range(50):
        pool.submit(release.wait)
    started = set(threading.enumerate()) - before
    release.set()
    pool.close()
    assert len(started) == 2


@pytest.mark.parametrize(("quota", "expected"), [(100000, "1"), (100000000, "unset")])
def test_a_single_worker_gets_threads_for_its_quota(tmp_path, monkeypatch, quota, expected):
    need_root()
    need_program("unshare", "util-linux")
    need(len(os.sched_getaffinity(0)) > 1, "two cores")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    write(tmp_path / "made-up", v1("", quota) | v2("", quota))
    # Plain files cover the real ones, for these processes alone.
    private = ["unshare", "--mount", "sh", "-c", 'mount --bind made-up /sys/fs/cgroup && exec "$@"', "sh"]
    run = ["syncline", "run", "--no-durable", "sh", "-c", "echo ${OMP_NUM_THREADS-unset}"]
    result = subprocess.run([*private, *run], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.stdout == f"[0] {expected}\n", result.stderr
