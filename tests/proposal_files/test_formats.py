"""Each format, opened as its consumer opens it."""

import contextlib
import json
import pickle
import pickletools
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

import proposal_jax as pj
from proposal_jax.proposal_files.formats.native import compute_ids_checksum
from proposal_jax.proposal_files.formats.registry import (
    FORMATS,
    NATIVE_FORMAT,
    Format,
    build_keys,
    export_proposals,
    read_saved_proposals,
)
from proposal_jax.proposal_files.records import (
    ImageKey,
    ImageRecord,
    ProposalDataset,
    SavedProposals,
    break_score_ties,
    sort_by_score,
)
from proposal_jax.utils.files import compute_path_checksum

BOXES = np.float32([[0, 0, 40, 30], [1.4, 2.6, 10.5, 20.2], [39.8, 29.7, 40, 30]])
SCORES = np.float32([2, 2, -1])
METADATA = {
    "method": "cascade",
    "trained_on": "box labels",
    "max_proposals": 3,
    "source": {"kind": "voc", "category_id": 7},
}


def build_dataset(ids=("000009", "000005"), metadata=METADATA):
    """Returns two images, the second without boxes."""
    image_keys = [ImageKey(image_id, f"JPEGImages/{image_id}.jpg") for image_id in ids]
    proposals = pj.Proposals(BOXES, SCORES)
    records = [
        ImageRecord(image_keys[0], (30, 40), "", proposals),
        ImageRecord(image_keys[1], (0, 0), "missing", proposals[:0]),
    ]
    source = metadata["source"] | {"images": 2, "ids_crc32": compute_ids_checksum(ids)}
    return ProposalDataset(metadata | {"source": source}, image_keys, lambda: iter(records))


@pytest.fixture
def write_format(tmp_path):
    def write_format(format, *arguments):
        path = tmp_path / format / "out"
        export_proposals(build_dataset(*arguments), format, path, overwrite=True)
        return path

    return write_format


def load_pickle(path):
    """Loads a pickle, after asserting that it imports only modules that NumPy 1 also has."""
    texts = {text for _, text, _ in pickletools.genops(path.read_bytes()) if isinstance(text, str)}
    modules = {text.split()[0] for text in texts if "numpy" in text or "proposal_jax" in text}
    assert modules == {"numpy"}
    return pickle.loads(path.read_bytes())


def test_export_detectron2_keeps_boxes_and_ranking(write_format):
    saved = load_pickle(write_format("detectron2"))
    assert saved["ids"] == ["000009", "000005"]
    assert saved["boxes"][1].shape == (0, 4)
    order = saved["objectness_logits"][0].argsort()[::-1]
    np.testing.assert_array_equal(saved["boxes"][0][order], BOXES)
    assert saved["boxes"][0].dtype == np.float32
    assert saved["boxes"][0].flags.writeable


def test_export_detectron1_has_inclusive_boxes_and_integer_ids(write_format):
    saved = load_pickle(write_format("detectron1"))
    assert saved["indexes"] == [9, 5]
    assert len(saved["scores"][0]) == 3
    expected = [[0, 0, 39, 29], [1.4, 2.6, 9.5, 19.2], [39, 29, 39, 29]]
    np.testing.assert_allclose(saved["boxes"][0], expected, atol=1e-5)


def test_export_mmdetection_is_keyed_by_path(write_format):
    saved = load_pickle(write_format("mmdetection"))
    assert list(saved) == ["JPEGImages/000009.jpg", "JPEGImages/000005.jpg"]
    np.testing.assert_array_equal(saved["JPEGImages/000009.jpg"]["bboxes"], BOXES)
    assert saved["JPEGImages/000005.jpg"]["scores"].shape == (0,)


def test_export_mat_has_one_based_yx_boxes(write_format):
    saved = scipy.io.loadmat(write_format("mat"))
    assert saved["boxes"].shape == (1, 2)
    assert saved["boxes"][0, 0].dtype == np.uint16
    assert saved["boxes"][0, 0].tolist() == [[1, 1, 30, 40], [4, 2, 20, 11], [30, 40, 30, 40]]
    assert saved["boxes"][0, 1].shape == (0, 4)
    assert saved["boxScores"][0, 0].shape == (3, 1)
    assert [name[0] for name in saved["images"][0]] == ["000009", "000005"]


def test_export_coco_loads_in_pycocotools(write_format):
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}, "images": [{"id": 5}, {"id": 9}], "categories": [{"id": 7}]}
    ground_truth.createIndex()
    saved = ground_truth.loadRes(str(write_format("coco")))
    results = saved.loadAnns(saved.getAnnIds(imgIds=9, catIds=7))
    assert [result["bbox"] for result in results] == [
        [0, 0, 40, 30],
        [1.4, 2.6, 9.1, 17.6],
        [39.8, 29.7, 0.2, 0.3],
    ]
    assert results[0]["score"] > results[1]["score"]


def test_export_coco_text_ids_remain_strings(write_format):
    saved = write_format("coco", ('50% "off"', "007"), METADATA | {"source": {"kind": "coco"}})
    assert json.loads(saved.read_text())[0]["image_id"] == '50% "off"'


def test_export_npy_overwrite_removes_previous_files(write_format):
    write_format("npy", ("old", "older"))
    assert sorted(path.name for path in write_format("npy").iterdir()) == [
        "000005.npy",
        "000009.npy",
    ]
    np.testing.assert_array_equal(np.load(write_format("npy") / "000009.npy"), BOXES)


def test_export_non_integer_ids_get_id_mapping(write_format):
    path = write_format("detectron1", ("b", "a"))
    assert load_pickle(path)["indexes"] == [1, 2]
    assert json.loads(Path(f"{path}.ids.json").read_text()) == {"1": "b", "2": "a"}
    assert load_pickle(write_format("detectron1", ("2008_000008", "4")))["indexes"] == [
        2008000008,
        4,
    ]
    assert not Path(f"{path}.ids.json").exists()


def test_proposal_file_pickled_reads_by_id(write_format):
    with (
        pj.ProposalFile(write_format(NATIVE_FORMAT)) as opened,
        pickle.loads(pickle.dumps(opened)) as saved,
    ):
        assert list(saved) == ["000009", "000005"]
        assert len(saved) == 2
        assert "9" not in saved
        np.testing.assert_array_equal(saved["000009"].boxes, BOXES)
        np.testing.assert_array_equal(saved["000009"].scores, SCORES)
        assert saved.record("000005").problem == "missing"
        assert saved.about == build_dataset().metadata


def test_export_formats_with_metadata_store_trained_on(write_format):
    for format in ("detectron2", "detectron1"):
        assert load_pickle(write_format(format))["trained_on"] == "box labels"
    assert scipy.io.loadmat(write_format("mat"), appendmat=False)["trained_on"][0] == "box labels"


def test_proposal_file_corrupt_or_newer_is_refused(write_format):
    path = write_format(NATIVE_FORMAT)
    for statement, message in (
        ("UPDATE images SET boxes = substr(boxes, 1, 20)", "out: .*truncated"),
        ("PRAGMA user_version = 2", "needs a newer proposal_jax"),
        ("PRAGMA application_id = 0", "not a finished proposal file"),
    ):
        database = sqlite3.connect(path, isolation_level=None)
        database.execute(statement)
        database.close()
        with pytest.raises(pj.InputError, match=message):
            pj.ProposalFile(path)["000009"]


def test_proposal_file_stored_format_1_is_read():
    stored = Path(__file__).parents[1] / "stored" / "proposals_1"
    expected = json.loads((stored / "expected.json").read_text())
    with pj.ProposalFile(stored / "photos.proposals") as saved:
        actual = {
            name: np.column_stack([proposals.boxes, proposals.scores]).tolist()
            for name, proposals in saved.items()
        }
        assert actual == expected
        assert saved.about["method"] == "cascade"


def test_proposal_file_earlier_format_is_migrated_without_modification(monkeypatch):
    def prefix_file_names(database):
        columns = "position, id, 'v2/' || file AS file, height, width, problem, boxes"
        database.execute(f"CREATE TEMP VIEW images AS SELECT {columns} FROM main.images")
        return database

    path = Path(__file__).parents[1] / "stored" / "proposals_1" / "photos.proposals"
    content = path.read_bytes()
    with pj.ProposalFile(path) as saved:
        expected = [f"v2/{saved.record(image_id).name.file}" for image_id in saved]
    monkeypatch.setattr(
        "proposal_jax.proposal_files.formats.native.FILE_MIGRATIONS", [prefix_file_names]
    )
    with pj.ProposalFile(path) as saved:
        assert [saved.record(image_id).name.file for image_id in saved] == expected
    assert path.read_bytes() == content


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"npy", "detreg", "yolo"}))
def test_export_same_dataset_gives_same_bytes(write_format, format):
    assert b"Created on" not in (first := write_format(format).read_bytes())
    assert write_format(format).read_bytes() == first


@pytest.mark.parametrize("format", ["mmdetection", "npy", "detectron1", "coco"])
def test_build_keys_collision_is_refused(format):
    image_keys = [ImageKey("a/img/1", "img/1.jpg"), ImageKey("b/img/1", "img/1.jpg")]
    with pytest.raises(pj.InputError, match=r"a/img/1 .* and b/img/1 .* would both be"):
        build_keys(format, image_keys, METADATA | {"source": {"kind": "folder"}})


def test_formats_new_row_is_generated_converted_and_evaluated(run_cli, photo_paths, monkeypatch):
    def write(dataset, keys, path):
        boxes = (record.proposals.boxes.tolist() for record in dataset.iterate_records())
        path.write_text("TOY" + json.dumps(dict(zip(keys, boxes, strict=True))))

    def read(path):
        boxes_by_id = json.loads(path.read_text().removeprefix("TOY"))
        ids = list(boxes_by_id)
        return SavedProposals(
            len(ids), lambda row: sort_by_score(np.float32(boxes_by_id[ids[row]])), ids
        )

    def is_export(path):
        return path.read_text().startswith("TOY")

    monkeypatch.setitem(FORMATS, "toy", Format(write, is_export, suffix=".toy", read=read))
    command = "generate", "photos", "--method=cascade"
    assert run_cli(*command, "--output=direct.toy")[0] == 0
    assert "already exists" in run_cli(*command, "--output=direct.toy")[0]
    assert run_cli(*command, "--output=native")[0] == 0
    assert run_cli("convert", "native", "--output=toy.json", "--format=toy")[0] == 0
    assert Path("toy.json").read_text() == Path("direct.toy").read_text()
    annotations = {
        "images": [{"id": "B", "file_name": "B.PNG"}],
        "annotations": [{"image_id": "B", "bbox": [100, 50, 200, 200]}],
    }
    Path("annotations.json").write_text(json.dumps(annotations))
    status, output = run_cli("evaluate", "toy.json", "annotations.json")
    assert status == 0
    # The toy format has no scores, so it lacks the last table.
    assert run_cli("evaluate", "native", "annotations.json")[1].startswith(output)


@pytest.mark.parametrize("format", ["detectron2", "mmdetection"])
def test_read_saved_proposals_write_only_format_lists_readable_ones(write_format, format):
    with pytest.raises(pj.InputError, match="not in a readable format: proposal_jax, mat, coco"):
        read_saved_proposals(write_format(format))


@given(st.lists(st.sampled_from([-3e5, -1.5, -1e-45, -0.0, 0.0, 1e-45, 2.0]), max_size=20))
def test_break_score_ties_sorted_scores_become_strict_and_stay_close(values):
    scores = np.sort(np.float32(values))[::-1]
    actual = break_score_ties(scores)
    assert (actual[1:] < actual[:-1]).all()
    np.testing.assert_allclose(actual, scores, rtol=1e-5, atol=1e-40)


@pytest.mark.parametrize("format", FORMATS)
def test_export_overwrite_replaces_only_the_same_format(write_format, format):
    path = write_format(format)
    for other, row in FORMATS.items():
        if row.is_export is FORMATS[format].is_export:
            export_proposals(build_dataset(), other, path, overwrite=True)
        else:
            with pytest.raises(pj.InputError, match="never replaced"):
                export_proposals(build_dataset(), other, path, overwrite=True)


@pytest.mark.parametrize(
    ("format", "write"),
    [
        (
            "detectron2",
            lambda path: path.write_bytes(pickle.dumps({"ids": ["1"], "boxes": [BOXES]})),
        ),
        ("mmdetection", lambda path: path.write_bytes(pickle.dumps({"a": {"bboxes": BOXES}}))),
        ("coco", lambda path: path.write_text('{"images": [], "annotations": []}')),
        ("coco", lambda path: path.write_text('[{"image_id": 1, "bbox": [1, 2, 3, 4]}]')),
        ("mat", lambda path: scipy.io.savemat(path, {"boxes": BOXES}, appendmat=False)),
        ("npy", lambda path: (path.mkdir(), np.save(path / "000009.npy", BOXES))),
        (NATIVE_FORMAT, lambda path: path.write_text("<annotation/>")),
    ],
)
def test_export_overwrite_onto_users_file_is_refused(tmp_path, format, write):
    write(path := tmp_path / "out")
    expected = compute_path_checksum(path)
    with pytest.raises(pj.InputError, match="out: exists and is not"):
        export_proposals(build_dataset(), format, path, overwrite=True)
    assert compute_path_checksum(path) == expected


def test_export_users_file_at_id_mapping_path_is_refused(tmp_path):
    (tmp_path / "out.ids.json").write_text('{"cat": 1}')
    with pytest.raises(pj.InputError, match=r"out\.ids\.json: exists and is not"):
        export_proposals(build_dataset(), "coco", tmp_path / "out", overwrite=True)


def read_all_records(path):
    with pj.ProposalFile(path) as saved:
        records = [saved.record(image_id) for image_id in saved]
        return saved.about, [
            (*record[:3], record.proposals.boxes.tolist(), record.proposals.scores.tolist())
            for record in records
        ]


def test_proposal_file_any_flipped_bit_is_harmless_or_one_line_error(write_format):
    path = write_format(NATIVE_FORMAT)
    content = np.frombuffer(path.read_bytes(), np.uint8)
    expected = read_all_records(path)
    rng = np.random.default_rng(0)
    error_count = 0
    for offset in np.flatnonzero(np.convolve(content > 0, np.ones(5), "same")):
        damaged = content.copy()
        damaged[offset] ^= 1 << int(rng.integers(8))
        path.write_bytes(damaged)
        try:
            assert read_all_records(path) == expected, offset
        except pj.InputError as error:
            assert str(error).startswith(str(path))
            assert "\n" not in str(error)
            error_count += 1
    assert error_count > 300


def test_proposal_file_without_checksums_changed_id_is_refused(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "proposals_1" / "photos.proposals"
    (tmp_path / "copy").write_bytes(stored.read_bytes())
    with contextlib.closing(sqlite3.connect(tmp_path / "copy", isolation_level=None)) as database:
        database.execute("UPDATE images SET id = 'other' WHERE position = 0")
    with pytest.raises(pj.InputError, match="copy: the proposal file is damaged"):
        pj.ProposalFile(tmp_path / "copy")


@pytest.mark.slow
def test_proposal_file_left_open_exits_quietly(write_format):
    program = (
        "import sys, proposal_jax as pj; saved = pj.ProposalFile(sys.argv[1]); saved['000009']"
    )
    command = [sys.executable, "-X", "dev", "-c", program, write_format(NATIVE_FORMAT)]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (0, "")
