import pytest

import proposal_jax as pj
from lib.model_cache import ensure_trained


@pytest.fixture
def checkpoint_path(tmp_path):
    """The checkpoint of an interrupted training run with seed 1."""
    path = tmp_path / "model.checkpoints/step-5"

    def train_until_interrupted():
        path.mkdir(parents=True)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ensure_trained(tmp_path / "model", {"seed": 1}, False, train_until_interrupted)
    return path


@pytest.mark.parametrize(("seed", "overwrite", "expected"), [(1, False, True), (2, True, False)])
def test_ensure_trained_interrupted_run_resumes_only_same_inputs(
    checkpoint_path, tmp_path, seed, overwrite, expected
):
    def train():
        (tmp_path / "model").mkdir()
        (tmp_path / "model/model.json").write_text(str(checkpoint_path.exists()))

    ensure_trained(tmp_path / "model", {"seed": seed}, overwrite, train)
    assert (tmp_path / "model/model.json").read_text() == str(expected)


def test_ensure_trained_checkpoint_of_other_inputs_rejected(checkpoint_path, tmp_path):
    with pytest.raises(pj.InputError, match="different configuration: seed is 2"):
        ensure_trained(tmp_path / "model", {"seed": 2}, False, pytest.fail)
    assert checkpoint_path.exists()
