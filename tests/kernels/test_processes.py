"""Forks, Python threads and a broken cache, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow

PRELUDE = """
import torch
from dither import _updates
from dither._kernels._run import run

torch.set_num_threads(2)
ones = torch.ones(200_000)

def works():
    return run([_updates.SumOfSquares(ones)]) == [200_000]
"""


def output_of(code, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_step():
    code = """
        import os
        assert works()
        child = os.fork()
        if not child:
            os._exit(0 if works() else 1)
        print(os.waitpid(child, 0)[1], works())
    """
    assert output_of(code) == "0 True"


def test_python_threads_can_step_at_once():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            print(all(pool.map(lambda _: works(), range(2000))))
    """
    assert output_of(code, NUMBA_THREADING_LAYER="workqueue") == "True"


def test_torch_keeps_its_thread_count():
    assert output_of("print(works(), torch.get_num_threads())", NUMBA_NUM_THREADS="4") == "True 2"


def test_a_truncated_cache_is_compiled_around_and_then_mended(tmp_path):
    def cached():
        return list(tmp_path.rglob("*.nbc"))

    assert output_of("print(works())", NUMBA_CACHE_DIR=str(tmp_path)) == "True"
    assert cached()
    for path in cached():
        path.write_bytes(path.read_bytes()[:100])
    for _ in range(2):
        assert output_of("print(works())", NUMBA_CACHE_DIR=str(tmp_path)) == "True"
    assert all(path.stat().st_size > 100 for path in cached())


def test_with_nowhere_to_cache():
    # With only this locator, Numba finds no folder for a function that is not in a notebook.
    assert output_of("print(works())", NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator") == "True"


def test_compiling_is_announced_once_and_reading_the_cache_is_not(tmp_path):
    code = """
        import sys
        sys.stderr = sys.stdout
        works()
    """
    first, second = (output_of(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (first.count("compiling"), second) == (1, "")
