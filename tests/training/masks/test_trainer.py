import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from synthetic import write_voc

import proposal_jax as pj
from lib import SCRIPTS_DIRECTORY
from proposal_jax.data.segmentation import SegmentationExample, read_voc_instances
from proposal_jax.training.masks.augmentation import compose_image, sample_targets


@pytest.fixture
def instances_dir(tmp_path):
    """One bright block per image, with a void border of two pixels on either side of its edge."""
    pixels = np.zeros((80, 100, 3), np.uint8)
    pixels[20:60, 30:70] = 255
    directory = write_voc(tmp_path / "voc", {"a": (pixels, [])}, {})
    labels = np.zeros((80, 100), np.uint8)
    labels[18:62, 28:72] = 255
    labels[22:58, 32:68] = 1
    for name in ("SegmentationObject", "ImageSets/Segmentation"):
        (directory / name).mkdir()
    Image.fromarray(labels).save(directory / "SegmentationObject/a.png")
    (directory / "ImageSets/Segmentation/trainval.txt").write_text("a\n")
    return directory


def test_read_voc_instances_void_border_is_split_between_neighbors(instances_dir):
    ((image, labels),) = read_voc_instances(instances_dir, "trainval")
    assert np.mean((labels[0] == 1) != (image[:, :, 0] > 127)) < 0.002


@pytest.mark.parametrize("seed", range(5))
def test_sample_targets_composed_image_aligns_masks_with_pixels(seed, monkeypatch):
    monkeypatch.setattr("proposal_jax.training.masks.augmentation._MEAN_PASTE_COUNT", 0)
    labels = np.triu(np.ones((90, 120), np.uint8), 30)
    example = SegmentationExample(np.dstack([255 * labels] * 3), labels[None])
    rng = np.random.default_rng(seed)
    image, label_map = compose_image(lambda: example, rng)
    assert np.mean((label_map > 0) != (image[:, :, 0] > 127)) < 0.02
    for box, mask in zip(*sample_targets(label_map, 4, rng), strict=True):
        crop = Image.fromarray(image[:, :, 0]).resize((24, 24), box=tuple(384 * box))
        assert np.mean(np.asarray(crop)[mask > 0.9] > 127) > 0.99


@pytest.mark.slow
def test_train_masks_script_saves_a_head_whose_loss_fell(
    instances_dir, boundary_directories, tmp_path
):
    flags = [f"--data_dir={instances_dir}", f"--bsds_dir={boundary_directories[0]}"]
    flags += [f"--workdir={tmp_path}", "--steps=30", "--step_images=2"]
    command = [sys.executable, SCRIPTS_DIRECTORY / "train_masks.py", *flags]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", process.stderr)]
    assert losses[-1] < 0.8 * losses[0]
    assert "voc trainval (1 images)" in pj.load_mask_head(tmp_path / "head").trained_on
