"""Host memory that ranks share."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.per_rank import CommPerRank
from yali_numba import Comm
from yali_numba.group import pages


def test_ranks_meet_on_a_python_without_memfd_create(monkeypatch):
    for name in "memfd_create", "MFD_CLOEXEC":  # as in conda-forge's builds
        monkeypatch.delattr(os, name, raising=False)
    arrays = [np.full(5, rank + 1, "float32") for rank in range(2)]
    with CommPerRank(["cpu"] * 2, 10) as both, ThreadPoolExecutor(2) as threads:
        list(threads.map(Comm.allreduce, both._comms, arrays))
    assert np.array_equal(arrays, np.full((2, 5), 3))


def test_a_memfd_is_not_inherited_by_other_programs():
    with open(pages.create_memfd("yali"), "rb") as file:
        assert not os.get_inheritable(file.fileno())


def test_a_memfd_that_cannot_be_made_says_why():
    with pytest.raises(OSError) as raised:
        pages.create_memfd("longer than Linux allows" * 20)
    assert raised.value.errno == errno.EINVAL
