"""Thread pools and device shardings."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_MAX_WORKERS = 16
_READ_CHUNK_SIZE = 4  # items per task, since each task costs the interpreter a thread switch


def get_core_count() -> int:
    """Returns the number of CPU cores available to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_worker_count() -> int:
    """Returns the thread count: one per core, plus one to cover blocking I/O."""
    return min(get_core_count() + 1, _MAX_WORKERS)


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int | None = None
) -> Iterator[Result]:
    """Yields `function(item)` in input order from a thread pool, with bounded prefetching.

    An exception from `function` or `items` is raised after all earlier results are yielded.
    """
    worker_count = worker_count or get_worker_count()
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(worker_count)
    iterator = iter(items)
    input_error = None
    try:
        while True:
            try:
                pending.append(pool.submit(function, next(iterator)))
            except StopIteration:
                break
            except Exception as error:
                input_error = error
                break
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if input_error:
            raise input_error
    finally:
        pool.shutdown(cancel_futures=True)


def map_batches_in_parallel[Item, Loaded, Result](
    read: Callable[[Item], Loaded],
    process: Callable[[Sequence[Item], list[Loaded]], Result],
    batches: Iterable[Sequence[Item]],
    worker_count: int,
) -> Iterator[Result]:
    """Like `map_in_parallel` of `process(batch, [read(item) for item in batch])`.

    All cores read the oldest batch's items, while earlier batches are being processed. At most
    `worker_count` batches hold loaded items at a time.
    """

    def read_chunk(chunk: Sequence[Item]) -> list[Loaded]:
        return [read(item) for item in chunk]

    def run_batch(batch: Sequence[Item]) -> Result:
        if len(batch) <= _READ_CHUNK_SIZE:
            return process(batch, read_chunk(batch))
        chunks = read_pool.map(read_chunk, itertools.batched(batch, _READ_CHUNK_SIZE))
        return process(batch, list(itertools.chain.from_iterable(chunks)))

    with ThreadPoolExecutor(get_worker_count()) as read_pool:
        yield from map_in_parallel(run_batch, batches, worker_count)


def shard_function[Result](
    function: Callable[[Any, Any], Result], sharding: NamedSharding | None
) -> Callable[[Any, Any], Result]:
    """Returns `function(shared, batch)` run on each device's shard of `batch`, if there are any.

    No device then waits on another's loops. Every output must have a leading batch axis.
    """
    if sharding is None:
        return function
    return jax.shard_map(
        function,
        mesh=sharding.mesh,
        in_specs=(PartitionSpec(), sharding.spec),
        out_specs=sharding.spec,
        check_vma=False,
    )


def make_batch_sharding(batch_size: int) -> NamedSharding:
    """Returns a sharding of the batch axis over the max device count that divides it."""
    devices = jax.local_devices()
    device_count = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
    mesh = Mesh(np.array(devices[:device_count]), ("batch",))
    return NamedSharding(mesh, PartitionSpec("batch"))


def make_replicated_sharding(sharding: NamedSharding) -> NamedSharding:
    """Returns a sharding that replicates an array on the devices of `sharding`."""
    return NamedSharding(sharding.mesh, PartitionSpec())
