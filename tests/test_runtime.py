import subprocess
import sys

import numpy  # noqa: F401 - It loads BLAS.
import pytest
from threadpoolctl import ThreadpoolController

from deltamodels._runtime import get_available_memory, single_blas_thread


def test_blas_thread_count_is_restored_after_outermost_exit():
    blas = ThreadpoolController().select(user_api="blas")

    def get_thread_count():
        return min(library["num_threads"] for library in blas.info() if "numpy" in library["filepath"])

    with blas.limit(limits=2):
        with single_blas_thread:
            with single_blas_thread:
                assert get_thread_count() == 1
            assert get_thread_count() == 1
        assert get_thread_count() == 2


def test_server_thread_limit_applies_to_faiss_imported_later_in_another_thread():
    program = """
import os
from concurrent.futures import ThreadPoolExecutor
from deltamodels._runtime import limit_library_threads
os.environ["OMP_NUM_THREADS"] = "4"
limit_library_threads()
import faiss
print(ThreadPoolExecutor().submit(faiss.omp_get_max_threads).result())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


@pytest.mark.parametrize(
    ("membership", "limited_directory", "limit_file", "statistics"),
    [
        ("0::/", "", "memory.max", "anon 300\nfile 600"),
        ("0::/system.slice/app.service", "system.slice", "memory.max", "anon 300\nfile 600"),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", "memory", "memory.limit_in_bytes", "rss 1\ntotal_rss 300"),
    ],
    ids=["v2-container", "v2-parent-slice", "v1-container"],
)
def test_available_memory_respects_cgroup_limit(tmp_path, membership, limited_directory, limit_file, statistics):
    directory = tmp_path / "sys/fs/cgroup" / limited_directory
    directory.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    (directory / "memory.stat").write_text(statistics)

    (directory / limit_file).write_text("1000\n")
    assert get_available_memory(tmp_path) == 700

    (directory / limit_file).write_text("max\n")
    assert get_available_memory(tmp_path) > 10**6
