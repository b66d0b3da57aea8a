from pathlib import Path

import pytest
from PIL import Image

import proposal_jax as pj
from proposal_jax.data.datasets import find_training_split, read_dataset

LINE = "1 0.5 0.25 0.5 0.25\n"


def write_files(contents):
    """None stands for an 80x40 image."""
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (80, 40)).save(name)
        else:
            Path(name).write_bytes(content.encode())


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("contents", "split"),
    [
        ({"images/a.jpg": None, "labels/a.txt": LINE, "data.yaml": "names: [cat, dog]"}, "all"),
        (
            {"images/train/a.jpg": None, "labels/train/a.txt": LINE, "images/val/b.jpg": None}
            | {"labels/val/b.txt": "", "train.txt": "a.jpg", "data.yaml": "names: {1: dog}"},
            "train",
        ),
        (
            {"train/images/a.png": None, "train/labels/a.txt": LINE, "README.roboflow.txt": "Hi"}
            | {"data.yaml": "train: ../train/images\nnames: ['cat', 'dog']"},
            "train",
        ),
        ({"a.JPG": None, "a.txt": LINE, "classes.txt": "cat\ndog\n"}, "all"),
        (
            {"obj_train_data/a.jpg": None, "obj_train_data/a.txt": LINE, "obj.names": "cat\ndog"},
            "all",
        ),
    ],
    ids=["flat", "ultralytics", "roboflow", "labelimg", "cvat"],
)
def test_read_dataset_each_tools_layout_gives_the_same_annotation(contents, split):
    write_files(contents)
    assert find_training_split(".") == split
    (annotation,) = read_dataset(".", split)
    assert annotation.boxes.tolist() == [[20, 5, 60, 15]]
    assert annotation.classes.tolist() == ["dog"]


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("\ufeff1.0\t0.5 0.25 5e-1 0.25 \r\n\r\n", ""),
        ("1 0.5 0.25 0.5 0.25 0.93", ""),
        ("1 0.25 0.125 0.75 0.2 0.5 0.375", ""),
        ("1 0.25 0.125 0.75 0.2 0.5 0.375 0.93", ""),
        ("1 0.5 0.25 0.5 0.25 0.9 0.9 2 0.1 0.1 2", "kpt_shape: [2, 3]"),
    ],
    ids=["windows", "score", "polygon", "scored polygon", "keypoints"],
)
def test_read_yolo_each_line_style_gives_the_same_box(line, config):
    write_files({"images/a.jpg": None, "labels/a.txt": line, "data.yaml": config})
    assert pj.read_yolo("data.yaml")[0].boxes.tolist() == [[20, 5, 60, 15]]


def test_read_yolo_unlabeled_image_is_background_only_inside_the_dataset():
    write_files({"set/images/a.jpg": None, "set/images/b.jpg": None, "set/labels/a.txt": LINE})
    write_files({"set/plot.png": None})
    assert [len(image.boxes) for image in pj.read_yolo("set")] == [1, 0]
    Path("set/images").rename("photos")
    assert [image.id for image in pj.read_yolo("set", images="photos")] == ["a"]
    with pytest.raises(pj.InputError, match=r"a\.txt: has no image of its own in set"):
        pj.read_yolo("set")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"labels/a.txt": "0 40 10 40 10"}, r"a\.txt: .* must be fractions"),
        ({"labels/a.txt": "0 nan 0.5 0.1 0.1"}, r"a\.txt: .* must be fractions"),
        ({"labels/a.txt": "0 0,5 0,5 0,1 0,1"}, r"a\.txt: cannot read the line"),
        ({"labels/a.txt": "0.5 0.5 0.1 0.1"}, r"a\.txt: .* expected a class index"),
        ({"labels/a.txt": "0 0.5 0.5 -0.1 0.1"}, r"a\.txt: .* is negative"),
        ({"data.yaml": "names: [a"}, r"data\.yaml: cannot read"),
        ({"images/a.png": None}, r"a\.png: has the same id"),
    ],
)
def test_read_yolo_invalid_file_is_named(contents, message):
    write_files({"images/a.jpg": None, "labels/a.txt": LINE} | contents)
    with pytest.raises(pj.InputError, match=message):
        pj.read_yolo(".")
