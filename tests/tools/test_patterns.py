from contextlib import ExitStack

import numpy as np
import pytest

from yali_numba.protocol.arithmetic import reduce_ranks
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.tuning import patterns
from yali_numba.tuning.endpoint import CpuEndpoint
from yali_numba.tuning.timing import Samples

from support import reference


@pytest.mark.parametrize("op", reference.OPS)
@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_the_expected_result_is_the_reference_in_any_order_of_ranks(dtype, op):
    rng = np.random.default_rng(1)
    blocks = [patterns.random_block(rng, as_dtype(dtype), op, 7) for _ in range(7)]
    for order in (blocks, blocks[::-1]):
        reference.assert_same_bits(reduce_ranks(np.stack(blocks), op), reference.reduce(order, op))


def test_one_wrong_element_is_found_anywhere_in_a_long_array():
    dtype, endpoint = as_dtype("float16"), CpuEndpoint()
    block = patterns.random_block(np.random.default_rng(2), dtype, "sum", 2)
    chunk = patterns.CHUNK_BYTES // block.nbytes * block.size
    count = 2 * chunk + block.size + 5
    with ExitStack() as undo:
        address = endpoint.allocate((count + 1) * 2, undo)
        values = endpoint.array(address, count + 1, dtype).view(np.uint16)
        values[-1] = 0xABCD
        patterns.tile(endpoint, address, count, block)
        assert values[-1] == 0xABCD
        assert np.array_equal(values[:-1], np.resize(block.view(np.uint16), count))
        for found, at in enumerate([0, chunk - 1, chunk, 2 * chunk, count - 5, count - 1]):
            assert patterns.count_wrong(endpoint, address, count, block) == found
            values[at] ^= 1
        assert patterns.count_wrong(endpoint, address, count, block) == 6


def test_p99_is_the_sample_that_one_in_a_hundred_exceeds():
    samples = Samples(range(200, 0, -1))
    assert (samples.median, samples.p99) == (100.5, 198)
