from pathlib import Path

import jax
import numpy as np
import pytest
from synthetic import write_coco, write_voc

import proposal_jax as pj
from lib.overlap import count_boundary_overlap, count_box_overlap, parse_trained_on
from proposal_jax.checkpoints.io import WEIGHTS_DIRECTORY, restore_checkpoint
from proposal_jax.training.api import format_trained_on

SPLITS = {"train": "01", "val": "23", "trainval": "0123", "test": "45"}


def make_trained_on(data, split, image_count):
    return format_trained_on(
        f"{Path(data).name} {split or ''}".strip(), image_count, jax.random.key(0)
    )


def write_dataset(directory, flickr_ids=None):
    """Writes six images. With `flickr_ids`, the annotations have VOC2007's <source>."""
    content = np.zeros((8, 8, 3), np.uint8), [("tall", 1, 1, 4, 4, 0)]
    write_voc(directory, dict.fromkeys("012345", content), SPLITS)
    for index, flickr_id in enumerate(flickr_ids or ()):
        path = directory / f"Annotations/{index}.xml"
        source = f"<database>The VOC2007 Database</database><flickrid>{flickr_id}</flickrid>"
        path.write_text(path.read_text().replace("\n", f"<source>{source}</source>", 1))
    return directory


def count_overlap(trained_on, directory, split):
    return count_box_overlap(trained_on, pj.read_voc(directory, split), directory)


def test_parse_trained_on_fine_tuned_model_lists_every_set():
    descriptions = (
        make_trained_on("my data (2)", "train", 7),
        make_trained_on("a b.json", None, 9),
    )
    assert parse_trained_on(", after ".join([*descriptions, pj.load("cascade").trained_on])) == [
        ("box labels", "my data (2)", ("train",), 7),
        ("box labels", "a b.json", (), 9),
        ("box labels", "VOC2007", ("trainval",), 5011),
    ]


def test_parse_trained_on_tuning_data_is_not_training_data():
    tuning = "hyperparameters tuned on the box labels of VOC2007 val (2510 images)"
    assert parse_trained_on(f"{tuning}; {make_trained_on('a', 'train', 7)}; {tuning}") == [
        ("box labels", "a", ("train",), 7)
    ]


@pytest.mark.parametrize(
    ("name", "flickr_ids", "split", "expected"),
    [
        ("renamed", range(6), "val", 2),
        ("renamed", range(6), "all", 4),
        ("renamed", range(6), "test", 0),
        ("custom", None, "val", 0),
        ("VOC2007", None, "val", 0),
        ("VOC2007", [325991873] * 6, "val", 0),
        ("VOC2007", ["NULL"] * 6, "val", 0),
    ],
)
def test_count_box_overlap_shipped_model_counts_only_voc2007(
    tmp_path, name, flickr_ids, split, expected
):
    directory = write_dataset(tmp_path / name, flickr_ids)
    assert count_overlap(pj.load("cascade").trained_on, directory, split) == expected


def test_count_box_overlap_no_trainval_list_counts_all_but_test(tmp_path):
    directory = write_dataset(tmp_path / "a", range(6))
    (directory / "ImageSets/Main/trainval.txt").unlink()
    assert count_overlap(pj.load("cascade").trained_on, directory, "all") == 4


@pytest.mark.parametrize(
    ("method", "is_trained"), [("refined", True), ("contour_symmetry", False), ("sas", False)]
)
def test_count_box_overlap_real_val_counts_for_box_trained_methods(voc_dir, method, is_trained):
    expected = len(pj.read_voc(voc_dir, "val")) if is_trained else 0
    assert count_overlap(pj.load(method).trained_on, voc_dir, "val") == expected


@pytest.mark.parametrize(
    ("training_sets", "expected"),
    [
        ([("custom", "train", 2)], 0),
        ([("custom", "trainval", 3)], 2),  # class-specific, so fewer images than the split
        ([("previous_name", "trainval", 4)], 2),
        ([("other", "trainval", 9)], 0),
        ([("other", "trainval", 9), ("custom", "val", 2)], 2),
    ],
)
def test_count_box_overlap_user_model_counts_its_training_sets(tmp_path, training_sets, expected):
    trained_on = ", after ".join(make_trained_on(*training_set) for training_set in training_sets)
    assert count_overlap(trained_on, write_dataset(tmp_path / "custom"), "val") == expected


@pytest.mark.parametrize(
    ("name", "image_count", "expected"),
    [("train.json", 4, 1), ("val.json", 3, 3), ("val.json", 100, 0), ("other.json", 3, 0)],
)
def test_count_box_overlap_coco_model_counts_its_file(tmp_path, name, image_count, expected):
    dataset = pj.read_voc(write_dataset(tmp_path / "a"), "all")
    images = tmp_path / "a/JPEGImages"
    write_coco(tmp_path / "train.json", dataset[:4])
    path = write_coco(tmp_path / "val.json", dataset[3:])
    trained_on = make_trained_on(name, None, image_count)
    assert count_box_overlap(trained_on, pj.read_coco(path, images), images, path) == expected


@pytest.mark.parametrize(
    ("branch", "split", "expected"),
    [
        ("contour", "val", 100),
        ("contour", "test", 0),
        ("symmetry", "train", 200),
        ("symmetry", "test", 0),
    ],
)
def test_count_boundary_overlap_shipped_network_counts_each_branch(branch, split, expected):
    def list_ids(split):
        return [f"{split}{index}" for index in range(100 if split == "val" else 200)]

    trained_on = restore_checkpoint(WEIGHTS_DIRECTORY / "scsdn_light").trained_on
    assert count_boundary_overlap(trained_on, branch, split, list_ids(split), list_ids) == expected


@pytest.mark.parametrize(("image_ids", "expected"), [("ab", 0), ("abc", 1)])
def test_count_boundary_overlap_held_out_images_not_counted(image_ids, expected):
    trained_on = "the axes of SYMMAX300 train (3 images)"
    count = count_boundary_overlap(trained_on, "symmetry", "train", image_ids, lambda _: [*"abcde"])
    assert count == expected
