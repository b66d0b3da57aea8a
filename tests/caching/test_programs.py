import os
import subprocess
import sys

import numpy as np
import pytest

from proposal_jax.caching.programs import CachedProgram


@pytest.fixture
def traced_shapes():
    return []


@pytest.fixture
def run_new_program(traced_shapes):
    """Returns a function that runs a new `CachedProgram`, as another process would."""

    def scale_rows(shared, batch):
        traced_shapes.append(batch.shape)
        return batch * shared["scale"], batch > 1

    def run_program(length, scale=2):
        batch = np.arange(length, dtype=np.float32)
        shared = {"ignored": np.zeros(5, np.int32), "scale": np.float32(scale)}
        products, flags = CachedProgram(scale_rows, "scale_rows")(shared, batch)
        np.testing.assert_array_equal(products, batch * scale, strict=True)
        np.testing.assert_array_equal(flags, batch > 1, strict=True)

    return run_program


def test_cached_program_stored_shape_is_neither_traced_nor_compiled(
    run_new_program, traced_shapes, cache_directory
):
    run_new_program(3)
    (executable_path,) = cache_directory.glob("*proposal_jax*-cache")
    with executable_path.open("rb") as file:  # an open file keeps its inode number in use
        run_new_program(3, scale=5)
        assert os.fstat(file.fileno()).st_ino == executable_path.stat().st_ino
    assert len(list(cache_directory.glob("*proposal_jax*-cache"))) == 1
    run_new_program(4)
    assert traced_shapes == [(3,), (4,)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("pattern", "trace_count"), [("*.entry", 2), ("*proposal_jax*-cache", 1)])
def test_cached_program_damaged_files_are_replaced(
    run_new_program, traced_shapes, cache_directory, pattern, trace_count
):
    run_new_program(3)
    paths = list(cache_directory.glob(pattern))
    for path in paths:
        path.write_bytes(path.read_bytes()[:50])
    for _ in range(2):
        run_new_program(3)
    assert min(path.stat().st_size for path in paths) > 50
    assert len(traced_shapes) == trace_count


def test_cached_program_sharded_batch_reuses_program_of_one_device(cache_directory):
    program = """
import jax, numpy as np
from proposal_jax.caching.programs import CachedProgram
from proposal_jax.utils.parallel import make_batch_sharding

def scale_sums(scale, rows):
    return (scale * rows.cumsum(),)

rows = np.arange(4, dtype=np.float32)
CachedProgram(scale_sums, "a")(np.float32(1), rows[:2])
(result,) = CachedProgram(None, "a", make_batch_sharding(4))(np.float32(10), rows)
print(len(result.devices()), result.tolist())
"""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory),
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
    }
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.strip() == "2 [0.0, 10.0, 20.0, 50.0]"
