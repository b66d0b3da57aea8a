"""Looks up exported boxes by each consumer's rules, and runs the recipes of docs/formats.md."""

import json
import pickle
import pickletools
import re
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import ExifTags, Image

import proposal_jax as pj
from proposal_jax.proposal_files import generate
from proposal_jax.proposal_files.formats.registry import choose_format, export_proposals
from proposal_jax.proposal_files.records import ImageKey, ImageRecord, ProposalDataset

DOCUMENT_PATH = Path(__file__).parents[2] / "docs" / "formats.md"
PICKLE_FORMATS = "detectron2", "detectron1", "mmdetection"
BOXES = np.float32([[0, 0, 40, 30], [2, 3, 11, 20], [5, 1, 30, 9]])
SCORES = np.float32([-1, -1, -2])


def get_boxes(index):
    """Returns boxes that differ for each image index."""
    return BOXES + index


def export_images(path, format, ids, proposals=None):
    image_keys = [ImageKey(image_id, f"JPEGImages/{image_id}.jpg") for image_id in ids]

    def iterate_records():
        for index, image_key in enumerate(image_keys):
            image_proposals = (
                pj.Proposals(get_boxes(index), SCORES) if proposals is None else proposals
            )
            yield ImageRecord(image_key, (50, 60), "", image_proposals)

    metadata = {"trained_on": "no labels", "max_proposals": 3, "source": {"kind": "voc"}}
    export_proposals(
        ProposalDataset(metadata, image_keys, iterate_records), format, path, overwrite=False
    )
    return path


def load_pickle(path):
    """Uses the default ASCII encoding, as PCL does."""
    return pickle.loads(path.read_bytes())


def read_code_block(heading, language):
    """Returns the first code block in `language` under `heading`."""
    section = DOCUMENT_PATH.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run_detreg_command(run_cli):
    command = shlex.split(read_code_block("DETReg", "sh").splitlines()[0])
    return run_cli(*command[1:], "--method=cascade")[0]  # the fastest method to compile


@pytest.fixture
def detreg_image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := Path("data/ilsvrc/train/n01")).mkdir(parents=True)
    return directory


def test_detreg_recipe_dotted_name_and_exif_matches_unrotated_image(
    run_cli, photo, detreg_image_directory
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(photo).save(path := detreg_image_directory / "a_jpg.rf.0123.jpg", exif=exif)
    assert run_detreg_command(run_cli) == 0
    boxes = np.load("boxes/a_jpg.npy")
    with Image.open(path) as image:
        expected = pj.propose(np.asarray(image), "cascade", 30).boxes
    np.testing.assert_array_equal(boxes, expected)
    assert boxes.shape == (30, 4)
    assert boxes.dtype == np.float32


def test_detreg_recipe_shared_prefix_is_refused_before_decoding(
    run_cli, photo, detreg_image_directory, monkeypatch
):
    for name in ("a.1.jpg", "a.2.jpg"):
        Image.fromarray(photo).save(detreg_image_directory / name)
    monkeypatch.setattr(generate, "read_views", lambda *_, **__: pytest.fail("decoded an image"))
    assert "would both be 'a' in format detreg" in run_detreg_command(run_cli)
    assert list(Path().iterdir()) == [Path("data")]


def test_npy_dotted_name_keeps_whole_stem(tmp_path):
    directory = export_images(tmp_path / "out", "npy", ["a.1", "a.2"])
    np.testing.assert_array_equal(np.load(directory / "a.2.npy"), get_boxes(1))


@pytest.mark.parametrize(("output", "expected"), [("out.npy", "npy"), ("out", "proposal_jax")])
def test_choose_format_by_suffix_never_selects_detreg(output, expected):
    assert choose_format(None, Path(output)) == expected


def test_detectron2_lookup_by_string_id_keeps_ranking(tmp_path):
    saved = load_pickle(export_images(tmp_path / "out", "detectron2", ["000009", "000005"]))
    index = list(map(str, saved["ids"])).index("000005")
    order = np.argsort(saved["objectness_logits"][index])[::-1]
    np.testing.assert_array_equal(saved["boxes"][index][order], get_boxes(1))


def test_detectron1_sorted_by_id_aligns_with_annotations(tmp_path):
    saved = load_pickle(export_images(tmp_path / "out", "detectron1", ["000010", "000009"]))
    first, second = np.argsort(saved["indexes"])
    assert (saved["indexes"][first], saved["indexes"][second]) == (9, 10)
    np.testing.assert_array_equal(saved["boxes"][first], get_boxes(1) - [0, 0, 1, 1])
    assert saved["scores"][first].shape == (3,)


def test_wetectron_lookup_by_whole_id_distinguishes_years(tmp_path):
    ids = ["2008_000001", "2009_000001"]
    saved = load_pickle(export_images(tmp_path / "out", "detectron1", ids))
    for index, image_id in enumerate(ids):
        boxes = saved["boxes"][saved["indexes"].index(int(image_id))]
        np.testing.assert_array_equal(boxes, get_boxes(index) - [0, 0, 1, 1])


def test_mmdetection_lookup_by_path_has_only_image_entries(tmp_path):
    saved = load_pickle(export_images(tmp_path / "out", "mmdetection", ["a", "é.1"]))
    entry = saved["/".join(Path("data/voc/JPEGImages/é.1.jpg").parts[-2:])]
    assert len(saved) == 2
    assert isinstance(entry, dict)
    assert entry["scores"].shape == (3,)
    np.testing.assert_array_equal(entry["bboxes"], get_boxes(1))


def test_fast_rcnn_lookup_by_split_index_gives_inclusive_boxes(tmp_path):
    saved = scipy.io.loadmat(export_images(tmp_path / "out.mat", "mat", ["000009", "000005"]))
    top, left, bottom, right = saved["boxes"].flat[1].T - 1
    np.testing.assert_array_equal(np.c_[left, top, right + 1, bottom + 1], get_boxes(1))


def test_wsddn_splits_concatenated_as_rows_sort_by_id(tmp_path):
    splits = [
        scipy.io.loadmat(export_images(tmp_path / f"{split}.mat", "mat", ids))
        for split, ids in {"trainval": ["000005", "000009"], "test": ["000007"]}.items()
    ]
    ids, boxes, scores = (
        np.hstack([split[name] for split in splits])[0] for name in ("images", "boxes", "boxScores")
    )
    order = np.argsort([float(image_id.item()) for image_id in ids])
    assert order.tolist() == [0, 2, 1]
    assert boxes[order[-1]].tolist() == [[2, 2, 31, 41], [5, 4, 21, 12], [3, 7, 10, 31]]
    assert scores[order[-1]].shape == (3, 1)


def test_pycocotools_recipe_exact_box_gives_full_recall(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_images(Path("val.json"), "coco", ["5"])
    annotation = {"id": 1, "image_id": 5, "category_id": 2, "bbox": [2, 3, 9, 17]}
    dataset = {
        "images": [{"id": 5}],
        "categories": [{"id": 1}, {"id": 2}],
        "annotations": [annotation | {"area": 153, "iscrowd": 0}],
    }
    Path("instances_val2017.json").write_text(json.dumps(dataset))
    exec(read_code_block("pycocotools", "python"), namespace := {})
    assert namespace["run"].stats[6:9].tolist() == [1, 1, 1]


def test_detectron1_pickle_uses_only_python2_opcodes_and_globals(tmp_path):
    path = export_images(tmp_path / "out", "detectron1", ["2008_000001"])
    operations = [(opcode, value) for opcode, value, _ in pickletools.genops(path.read_bytes())]
    assert (operations[0][0].name, operations[0][1]) == ("PROTO", 2)
    assert max(opcode.proto for opcode, _ in operations) == 2
    assert {value for opcode, value in operations if opcode.name == "GLOBAL"} == {
        "numpy ndarray",
        "_codecs encode",
        "__builtin__ bytearray",
        "__builtin__ list",
    }


@pytest.mark.parametrize("format", PICKLE_FORMATS)
def test_pickle_many_images_is_streamed(tmp_path, format):
    values = np.random.default_rng(0).uniform(0, 50, (2000, 5)).astype(np.float32)
    proposals = pj.Proposals(values[:, :4], values[:, 4])
    ids = list(map(str, range(200)))
    tracemalloc.start()
    try:
        path = export_images(tmp_path / "out", format, ids, proposals)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    data_bytes = values.nbytes * len(ids)
    assert path.stat().st_size > data_bytes
    assert peak_bytes < data_bytes / 10
