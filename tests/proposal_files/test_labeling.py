"""The labeling formats and the filters of `generate` and `convert`, with their consumers."""

import json
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import supervision as sv
from PIL import Image
from pycocotools.coco import COCO

import proposal_jax as pj

FILTER_FLAGS = "--max_iou=0.2", "--max_area_fraction=0.4", "--min_score=-50", "--max_proposals=4"
OUTPUTS = {"yolo": "labels", "coco_dataset": "labels.json"}


@pytest.fixture
def expected(photo, tmp_path, monkeypatch):
    """Writes two photos, and returns their filtered proposals by file name."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    Image.fromarray(photo).save("photos/a.v2.jpg")
    Image.fromarray(photo[:, 200:]).save("photos/b 1.png")
    return {
        path.name: pj.propose(path, "cascade").filter(max_iou=0.2, max_area_fraction=0.4)[:4]
        for path in sorted(Path("photos").iterdir())
    }


def export_labels(run_cli, format, *flags):
    command = "generate", "photos", "--method=cascade", f"--output={OUTPUTS[format]}"
    return run_cli(*command, f"--format={format}", *FILTER_FLAGS, *flags)[0]


def read_with_supervision(format):
    if format == "yolo":
        dataset = sv.DetectionDataset.from_yolo("photos", "labels/labels", "labels/data.yaml")
    else:
        dataset = sv.DetectionDataset.from_coco(
            "photos", "labels.json", mask_rasterizer="pycocotools"
        )
    assert dataset.classes == ["object"]
    return {Path(path).name: detections for path, detections in dataset.annotations.items()}


@pytest.mark.parametrize("format", OUTPUTS)
def test_export_boxes_are_read_by_supervision_and_read_back(run_cli, expected, format):
    assert export_labels(run_cli, format) == 0
    output = OUTPUTS[format]
    dataset = (
        pj.read_yolo(output, images="photos")
        if format == "yolo"
        else pj.read_coco(output, "photos")
    )
    detections = read_with_supervision(format)
    assert [image.path.name for image in dataset] == list(expected)
    for image, (name, proposals) in zip(dataset, expected.items(), strict=True):
        np.testing.assert_allclose(detections[name].xyxy, proposals.boxes, atol=0.011)
        np.testing.assert_allclose(image.boxes, proposals.boxes, atol=0.011)
    status, table = run_cli("evaluate", output, output, "--images=photos")
    assert status == 0
    assert re.search(r"\| 10 +(\| 1\.00 +){3}\|\n", table)  # precision, AP0.5 and AP


@pytest.mark.parametrize("format", OUTPUTS)
def test_export_masks_are_read_as_the_predicted_ones(run_cli, expected, format):
    assert export_labels(run_cli, format, "--masks") == 0
    readings = [{name: entry.mask for name, entry in read_with_supervision(format).items()}]
    if format == "coco_dataset":
        coco = COCO("labels.json")
        assert "masks were trained on" in coco.dataset["info"]["description"]
        readings.append(
            {
                image["file_name"]: np.array(list(map(coco.annToMask, coco.imgToAnns[key])), bool)
                for key, image in coco.imgs.items()
            }
        )
    for name, proposals in expected.items():
        masks = pj.predict_masks(f"photos/{name}", proposals)
        for reading in readings:
            assert (masks & reading[name]).sum() / (masks | reading[name]).sum() > 0.9


@pytest.mark.parametrize("format", OUTPUTS)
def test_convert_filter_and_masks_equal_direct_export(run_cli, expected, format):
    Path("photos/sub").mkdir()
    shutil.copy("photos/a.v2.jpg", "photos/sub")
    assert export_labels(run_cli, format, "--masks") == 0
    assert run_cli("generate", "photos", "--method=cascade", "--output=native")[0] == 0
    command = (
        "convert",
        "native",
        "--output=converted",
        f"--format={format}",
        *FILTER_FLAGS,
        "--masks",
    )
    assert "needs --images" in run_cli(*command)[0]
    assert run_cli(*command, "--images=photos")[0] == 0
    name = "labels/sub/a.v2.txt" if format == "yolo" else ""
    assert Path("converted", name).read_text() == Path(OUTPUTS[format], name).read_text()


@pytest.mark.parametrize("format", OUTPUTS)
def test_overwrite_corrected_labels_are_never_replaced(run_cli, expected, format):
    assert export_labels(run_cli, format) == 0
    assert export_labels(run_cli, format, "--overwrite") == 0
    path = Path("labels/labels/b 1.txt" if format == "yolo" else "labels.json")
    path.write_text(corrected := path.read_text().replace("0", "1", 1))
    assert "is not an unedited output" in export_labels(run_cli, format, "--overwrite")
    assert path.read_text() == corrected


def test_coco_dataset_from_coco_source_keeps_ids_and_directories(run_cli, expected):
    images = [{"id": 70, "file_name": "photos/a.v2.jpg"}, {"id": 3, "file_name": "missing.jpg"}]
    Path("in.json").write_text(json.dumps({"images": images}))
    with pytest.raises(pj.InputError, match=r"1 of the images could not be read.*missing\.jpg"):
        pj.generate("in.json", "out.json", "cascade", 2, images=".", format="coco_dataset")
    assert COCO("out.json").dataset["images"] == [images[0] | {"width": 451, "height": 300}]


def test_propose_filter_flags_equal_the_method(run_cli, expected):
    status, output = run_cli("propose", "photos/b 1.png", "--method=cascade", *FILTER_FLAGS)
    assert status == 0
    np.testing.assert_allclose(json.loads(output)["boxes"], expected["b 1.png"].boxes, atol=0.006)


def test_generate_masks_in_other_format_is_refused(expected):
    with pytest.raises(pj.InputError, match="format is coco, but masks need yolo or coco_dataset"):
        pj.generate("photos", "out.json", masks=True)


def test_generate_model_resumes_only_with_the_same_stages(expected, decoded_files):
    def make_model(weight):
        return pj.Model(
            {},
            features=lambda params, image, size: size,
            candidates=lambda size: (
                jnp.float32([[0, 0, 9, 9], [5, 5, 20, 20]]),
                jnp.ones(2, bool),
            ),
            scorer=lambda size, boxes: weight * boxes[:, 0],
        )

    Path("photos/c.jpg").touch()
    with pytest.raises(pj.InputError, match="could not be read"):
        pj.generate("photos", "out", make_model(1.0))
    shutil.copy("photos/a.v2.jpg", "photos/c.jpg")
    with pytest.raises(pj.InputError, match=r'method is "model-\w+", but'):
        pj.generate("photos", "out", make_model(-1.0))
    decoded_files.clear()
    assert pj.generate("photos", "out", make_model(1.0)) == []
    assert decoded_files == ["c.jpg"]
    assert pj.ProposalFile("out")["c"].scores.tolist() == [5, 0]
