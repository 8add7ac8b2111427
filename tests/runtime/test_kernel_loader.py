"""Who compiles which kernel, and where it is kept. Each script is a process of a host that starts cold."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from syncline.runtime import kernel_cache, system

# `largest` is the quickest to compile.
PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
from syncline.protocol import kernels
from syncline.runtime import kernel_helper, kernel_loader

idle = []
kernel_helper._leave_only_idle_cores = idle.append  # a test machine has none
kernel_helper.PATIENCE_SECONDS = 1000
helpers = []
start = kernel_helper.CompileHelper._start

def noting(helper, is_idle):
    helpers.append(process := start(helper, is_idle))
    on_helper(process, is_idle)
    return process

def on_helper(process, is_idle):
    pass

kernel_helper.CompileHelper._start = noting

def use():
    assert kernels.forms[4].largest(np.float32([1, -3, 2])) == 3

def settle():
    for thread in threading.enumerate():
        if thread.name == "syncline-kernels":
            thread.join()

def load():
    kernel_loader.prepare(10**7)
    use()
    settle()
    use()

def outcome():
    fused = sorted(vars(kernels.forms[4]).keys() - {"dtype"})
    compiled = sum(len(getattr(kernels.forms[4], name).stats.cache_misses) for name in fused)
    print(*fused, f"here={compiled}", f"helpers={len(helpers)}")
"""


@pytest.fixture
def host(tmp_path):
    def run(script):
        command = [sys.executable, "-X", "faulthandler", "-c", PRELUDE + dedent(script)]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), done.stderr

    return run


def test_nothing_is_imported_or_compiled_for_a_small_state_or_before_a_kernel_is_used(host):
    script = """
        kernel_loader.prepare(1000)
        assert kernels.forms[4] is kernels.plain
        kernel_loader.prepare(10**7)
        settle()
        assert "numba" not in sys.modules and kernels.forms[8] is kernels.plain
        outcome()
    """
    assert host(script) == ("here=0 helpers=0", "")


def test_one_helper_of_a_host_compiles_what_is_used_and_mends_what_is_damaged(host, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        runs = sorted(pool.map(host, ["load(); outcome()"] * 2))
    assert runs == [("largest here=0 helpers=0", ""), ("largest here=0 helpers=1", "")]
    assert host("kernel_loader.prepare(10**7); settle(); outcome()") == runs[0]
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    assert host("load(); outcome()") == runs[1]


def test_neither_a_process_killed_in_its_turn_nor_a_starved_helper_holds_up_the_next(host):
    script = """
        if not os.fork():
            def on_helper(process, is_idle):
                process.kill()
                os.kill(os.getpid(), signal.SIGKILL)
            load()
        assert os.wait()[1] == signal.SIGKILL
        kernel_helper.PATIENCE_SECONDS = 0
        load()
        assert idle == [helpers[0].pid]
        outcome()
    """
    assert host(script) == ("largest here=0 helpers=2", "")


def test_helpers_that_keep_being_killed_leave_the_numpy_form_and_a_warning(host):
    printed, logged = host("""
        on_helper = lambda process, is_idle: process.kill()
        load()
        assert "numba" not in sys.modules
        outcome()
    """)
    assert printed == "here=0 helpers=3"
    assert "slower numpy kernels" in logged and "Is memory short?" in logged


def test_with_nowhere_to_cache_a_process_compiles_for_itself_and_can_fork_and_exit_meanwhile(host):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        kernel_loader.find_cache = lambda: None
        kernel_loader.prepare(10**7)
        use()
        while "numba" not in sys.modules:
            time.sleep(0.01)
        if not os.fork():
            from numba.core.compiler_lock import global_compiler_lock
            os._exit(0 if global_compiler_lock._lock.acquire(blocking=False) else 1)
        assert os.wait()[1] == 0
        outcome()
        kernels.forms[4].scatter
        time.sleep(0.05)
    """
    assert host(script) == ("largest here=1 helpers=0", "")


@pytest.mark.parametrize(("module", "warning"), [("numba", ""), ("llvmlite.binding", "slower numpy kernels")])
def test_the_numpy_form_serves_if_numba_is_missing_or_broken(host, module, warning):
    _, logged = host(f"""
        sys.modules[{module!r}] = None
        sys.frozen = True  # so that there is no helper
        load()
        assert kernels.forms[4].largest is kernels.plain.largest and not helpers
    """)
    assert warning in logged and bool(logged) == bool(warning)


def test_a_read_only_install_caches_in_the_home_or_else_in_a_temporary_folder_if_it_is_private(
    tmp_path, monkeypatch
):
    blocked = tmp_path / "file"
    blocked.touch()  # a file in the way stops root too
    monkeypatch.setattr(kernel_cache, "_SOURCES", blocked)
    monkeypatch.setattr(system.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(blocked))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert kernel_cache.find_cache().folder.parent == tmp_path / "home/syncline"
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    temporary = kernel_cache.find_cache().folder.parent
    assert temporary == tmp_path / f"syncline-kernels-{os.getuid()}"
    temporary.chmod(0o777)
    assert kernel_cache.find_cache() is None
