import itertools
import threading
import time

import numpy as np
import pytest

from proposal_jax.inference import preprocessing
from proposal_jax.utils import parallel
from proposal_jax.utils.parallel import map_batches_in_parallel


def test_map_in_parallel_uneven_durations_keep_order():
    def delay_every_fourth(value):
        time.sleep(0.02 * (value % 4 == 0))
        return value

    assert list(parallel.map_in_parallel(delay_every_fourth, range(20))) == list(range(20))


def test_map_in_parallel_infinite_input_has_bounded_prefetch():
    counter = itertools.count()
    assert list(itertools.islice(parallel.map_in_parallel(abs, counter), 3)) == [0, 1, 2]
    assert next(counter) < 40


def test_map_in_parallel_failing_input_yields_earlier_results():
    results = []
    with pytest.raises(ZeroDivisionError):
        results.extend(parallel.map_in_parallel(abs, (6 // value for value in (3, 2, 1, 0, 1))))
    assert results == [2, 3, 6]


def test_resize_long_side_extreme_aspect_keeps_one_pixel():
    assert preprocessing.resize_long_side(np.zeros((1, 4000, 3), np.uint8), 500).shape == (
        1,
        500,
        3,
    )


def test_map_batches_in_parallel_one_batch_is_read_by_several_threads():
    barrier = threading.Barrier(2, timeout=60)

    def read_item(item):
        if item in (0, 9):  # the first and the last of a batch
            barrier.wait()
        return -item

    batches = [range(10), range(10, 12)]
    results = map_batches_in_parallel(read_item, lambda *pair: pair, batches, worker_count=1)
    assert list(results) == [(batch, [-item for item in batch]) for batch in batches]
