"""The dispatch between VOC and COCO."""

import numpy as np
import pytest
from synthetic import write_coco

import proposal_jax as pj
from proposal_jax.data.datasets import read_dataset
from proposal_jax.data.sources import read_source


def test_read_dataset_voc_and_coco_give_same_images_as_read_source(shapes_dir, tmp_path):
    voc_dataset = read_dataset(shapes_dir, "test")
    coco_arguments = write_coco(tmp_path / "a.json", voc_dataset), None, shapes_dir / "JPEGImages"
    coco_dataset = read_dataset(*coco_arguments)
    for expected, actual in zip(voc_dataset, coco_dataset, strict=True):
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
    expected_paths = [str(annotation.path) for annotation in voc_dataset]
    assert len(expected_paths) == 20
    for arguments in ((shapes_dir, "test"), coco_arguments):
        assert [entry.path for entry in read_source(*arguments).entries] == expected_paths


@pytest.mark.parametrize(
    ("read", "name", "options", "message"),
    [
        (read_dataset, "missing", {}, "missing: no such file or directory"),
        (read_dataset, ".", {"images": "."}, "is not a COCO file"),
        (read_dataset, "a.json", {}, "a COCO file also needs images"),
        (read_source, "a.json", {}, "a COCO file also needs images"),
        (read_source, "a.json", {"split": "test"}, "split='test' applies to a VOC directory"),
    ],
)
def test_dispatch_invalid_arguments_name_the_cause(tmp_path, read, name, options, message):
    (tmp_path / "a.json").touch()
    with pytest.raises(pj.InputError, match=message):
        read(tmp_path / name, **options)
