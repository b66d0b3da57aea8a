"""Strict JAX, checked shapes, and the data that many tests share."""

import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jaxtyping import install_import_hook

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

TYPE_CHECKED_MODULES = [
    "ops.boxes",
    "ops.nms",
    "evaluation.matching",
    "methods.cascade.features",
    "methods.cascade.quantization",
    "training.cascade.sampling",
    "networks.layers",
    "networks.scsdn.loss",
]
TYPE_CHECKER = "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))"
with install_import_hook([f"proposal_jax.{name}" for name in TYPE_CHECKED_MODULES], TYPE_CHECKER):
    import proposal_jax as pj
    import proposal_jax.networks.scsdn.loss
    import proposal_jax.training.cascade.trainer
    from proposal_jax.inference.tiling import read_views

from synthetic import write_boundary_datasets, write_shapes  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Commands under test share compiled programs, and keep them out of the user's cache."""
    base = tmp_path_factory.getbasetemp()
    default = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(default))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = directory
    jax.config.update("jax_compilation_cache_dir", directory)


@pytest.fixture(scope="session")
def data_dir():
    if "PROPOSAL_JAX_DATA" not in os.environ:
        pytest.skip("set PROPOSAL_JAX_DATA to the directory with VOCdevkit, BSDS500 and SYMMAX300")
    return Path(os.environ["PROPOSAL_JAX_DATA"]).resolve()


@pytest.fixture(scope="session")
def voc_dir(data_dir):
    return data_dir / "VOCdevkit" / "VOC2007"


@pytest.fixture(scope="session", params=["light", pytest.param("vgg16", marks=pytest.mark.slow)])
def network_name(request):
    """Each network's name. VGG-16 is a large download, so it runs only with the real data."""
    if request.param == "vgg16":
        request.getfixturevalue("data_dir")
    return request.param


@pytest.fixture(scope="session")
def boundary_directories(tmp_path_factory):
    return write_boundary_datasets(tmp_path_factory.mktemp("traced"))


@pytest.fixture(scope="session")
def photo():
    from skimage import data

    return data.chelsea()


@pytest.fixture(scope="session")
def shapes_dir(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def shapes_model(shapes_dir, tmp_path_factory):
    """The directory of a small model trained on the shapes."""
    from synthetic import SMALL_SETTINGS

    directory = tmp_path_factory.mktemp("models") / "shapes"
    pj.train(shapes_dir, directory, jax.random.key(0), settings=SMALL_SETTINGS)
    return directory


@pytest.fixture
def run_cli(capsys):
    """Runs a command in this process. Gives its exit status or message, and what it printed."""
    from proposal_jax.cli.main import main

    def run_cli(*arguments):
        try:
            status = main(list(map(str, arguments))) or 0
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run_cli


@pytest.fixture
def decoded_files(monkeypatch):
    """The names of the files that `generate` computes."""
    names = []

    def record_read(model, path, exif):
        names.append(Path(path).name)
        return read_views(model, path, exif=exif)

    monkeypatch.setattr("proposal_jax.proposal_files.generate.read_views", record_read)
    return names


@pytest.fixture
def photo_paths(photo, tmp_path, monkeypatch):
    """A directory tree in the working directory, and each image's id, in order."""
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    files = {"B": "B.PNG", "a.v2": "a.v2.jpg", "sub/c": "sub/c.webp", "sub/ü 1": "sub/ü 1.tif"}
    Path("photos/sub").mkdir(parents=True)
    for number, name in enumerate(files.values()):
        Image.fromarray(photo[20 * number :, 30 * number :]).save(Path("photos", name))
    return {name: Path("photos", file) for name, file in files.items()}
