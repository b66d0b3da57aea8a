import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path):
    """An empty directory for both caches, in which JAX stores even the smallest program."""
    options = {
        "jax_compilation_cache_dir": str(tmp_path / "cache"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    saved_options = {name: jax.config.values[name] for name in options}

    def apply_options(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply_options(options)
    yield tmp_path / "cache"
    apply_options(saved_options)
