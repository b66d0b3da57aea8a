"""`generate`, `convert`, `merge` and `evaluate`, through the command line."""

import errno
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image
from synthetic import format_annotation_xml

import proposal_jax as pj
from proposal_jax.proposal_files import journal
from proposal_jax.proposal_files.formats.registry import FORMATS, NATIVE_FORMAT

GENERATE = "generate", "photos", "--method=cascade"


def start_command(*arguments, environment=None, **options):
    command = [sys.executable, "-m", "proposal_jax", *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | (environment or {}), stderr=subprocess.PIPE, text=True, **options
    )


def assert_equals_propose(path, images):
    with pj.ProposalFile(path) as saved:
        assert list(saved) == list(images)
        for name, image in images.items():
            expected = pj.propose(image, "cascade")
            np.testing.assert_array_equal(saved[name].boxes, expected.boxes)
            np.testing.assert_array_equal(saved[name].scores, expected.scores)


def list_output_files():
    return sorted(set(map(str, Path().iterdir())) - {"photos"})


@pytest.fixture
def interrupted_job(run_cli, photo_paths, monkeypatch):
    """A job that computed every image, and whose export failed on a full disk."""

    def fail_to_write(dataset, keys, path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setitem(FORMATS, NATIVE_FORMAT, FORMATS[NATIVE_FORMAT]._replace(write=fail_to_write))
        status, _ = run_cli(*GENERATE, "--output=out")
    assert "No space left" in status
    assert "kept in out.partial" in status
    assert list_output_files() == ["out.partial"]


def test_generate_directory_equals_propose(run_cli, photo_paths):
    for name in ("notes.txt", "sub/more.TXT", "README", ".hidden.jpg", ".git/x.jpg"):
        Path("photos", name).parent.mkdir(exist_ok=True)
        Path("photos", name).touch()
    Path("photos/sub/loop").symlink_to("..")
    status, output = run_cli(*GENERATE, "--output=out")
    assert status == 0
    assert "Skipped 3 other files: 2 .txt, 1 no extension" in output
    assert list_output_files() == ["out"]
    assert_equals_propose("out", photo_paths)
    metadata = pj.ProposalFile("out").about
    assert "box labels" in metadata["trained_on"]
    assert metadata["settings"]["eta"] == 0.65
    assert str(Path.cwd()).encode() not in Path("out").read_bytes()


def test_generate_list_keeps_its_order(run_cli, photo_paths):
    Path("list.txt").write_bytes("photos/sub/c.webp\r\n\r\n./photos/B.PNG".encode("utf-8-sig"))
    assert run_cli("generate", "list.txt", "--method=cascade", "--output=out")[0] == 0
    assert_equals_propose(
        "out", {"photos/sub/c": photo_paths["sub/c"], "photos/B": photo_paths["B"]}
    )


def test_generate_unreadable_images_keep_their_positions(run_cli, photo_paths):
    Path("photos/a.v2.jpg").write_bytes(Path("photos/a.v2.jpg").read_bytes()[:3000])
    Path("photos/e\x1b.jpg").touch()
    status, output = run_cli(*GENERATE, "--output=out", "--batch_size=1")
    assert "2 of the images could not be read" in status
    assert "a.v2.jpg: cannot read the image: image file is truncated" in output
    assert r"e\x1b.jpg: the file is empty" in output
    assert [len(proposals) for proposals in pj.ProposalFile("out").values()] == [
        1000,
        0,
        0,
        1000,
        1000,
    ]


def test_generate_size_mismatch_is_reported_unless_exif_is_ignored(run_cli, photo, photo_paths):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(photo).save("photos/rotated.png", exif=exif)
    content = {"images": [{"id": 8, "file_name": "rotated.png", "height": 300, "width": 451}]}
    Path("a.json").write_text(json.dumps(content))
    command = "generate", "a.json", "--images=photos", "--method=cascade"
    status, output = run_cli(*command, "--output=one")
    assert status == 0
    assert "rotated.png: is 300x451, but its annotation says 451x300" in output
    assert "warning" not in run_cli(*command, "--output=two", "--ignore_exif")[1]
    assert_equals_propose("two", {"8": photo})


def test_generate_box_filter_applies_before_max_proposals(run_cli, photo, photo_paths):
    Image.fromarray(photo.repeat(3, axis=0).repeat(3, axis=1)).save(photo_paths["B"])
    run_cli(
        *GENERATE, "--output=out", "--smallest_side=50", "--largest_side=400", "--widest_aspect=1.9"
    )
    unfiltered = pj.propose(photo_paths["B"], "cascade", 5000).boxes
    short_sides, long_sides = np.sort(unfiltered[:, 2:] - unfiltered[:, :2], axis=1).T
    expected = unfiltered[
        (short_sides >= 50) & (long_sides <= 400) & (long_sides <= 1.9 * short_sides)
    ]
    assert len(expected)
    assert not set(map(tuple, expected)) <= set(map(tuple, unfiltered[:1000]))
    np.testing.assert_array_equal(pj.ProposalFile("out")["B"].boxes, expected[:1000])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output=existing", "existing: exists and is not"),
        ("--output=photos/sub --overwrite", "sub: exists and is not"),
        ("--output=photos --format=npy --overwrite", "is also an input"),
        ("--output=out.pkl", "pass a format: detectron2, detectron1, mmdetection"),
        ("--output=out --format=npy", "would both be 'c' in format npy"),
        ("--output=out --smallest_side=9 --largest_side=8", "no box could pass"),
        ("--output=out --shard=2 --shards=2", "--shard from 0"),
        ("--output=out --coordinator=127.0.0.1:1", "together"),
        ("--output=existing/out", "existing"),
    ],
)
def test_generate_invalid_flags_are_refused_before_decoding(
    run_cli, photo_paths, decoded_files, flags, message
):
    Path("existing").write_text("user data")
    shutil.copy(photo_paths["B"], "photos/c.png")
    status, _ = run_cli(*GENERATE, *flags.split())
    assert message in status
    assert "\n" not in status
    assert not decoded_files
    assert list_output_files() == ["existing"]
    assert Path("existing").read_text() == "user data"


def test_generate_duplicate_id_or_oversized_mat_is_refused_before_decoding(
    run_cli, photo_paths, decoded_files
):
    Path("list.txt").write_text(
        "\n".join(["photos/B.PNG", *(f"{index}.jpg" for index in range(3000))])
    )
    assert (
        "2 GB"
        in run_cli(
            "generate", "list.txt", "--method=cascade", "--output=a.mat", "--max_proposals=100000"
        )[0]
    )
    shutil.copy(photo_paths["B"], "photos/B.jpg")
    assert "would both be 'B'" in run_cli(*GENERATE, "--output=out", "--format=mmdetection")[0]
    assert not decoded_files


def test_generate_resumed_computes_only_new_and_changed_images(
    run_cli, photo, photo_paths, interrupted_job, decoded_files
):
    original = photo_paths["sub/ü 1"].stat()
    Image.fromarray(photo[60:, 90:][::-1]).save(photo_paths["sub/ü 1"])
    os.utime(photo_paths["sub/ü 1"], ns=(original.st_atime_ns, original.st_mtime_ns))
    assert photo_paths["sub/ü 1"].stat().st_size == original.st_size
    os.utime(photo_paths["B"], (5, 5))
    shutil.copy(photo_paths["B"], "photos/new.png")
    photo_paths["sub/c"].unlink()
    assert run_cli(*GENERATE, "--output=out")[0] == 0
    assert sorted(decoded_files) == ["new.png", "ü 1.tif"]
    run_cli(*GENERATE, "--output=uninterrupted")
    assert Path("out").read_bytes() == Path("uninterrupted").read_bytes()
    assert list_output_files() == [
        "out",
        "uninterrupted",
    ]


def test_generate_resumed_with_other_settings_names_the_difference(
    run_cli, photo_paths, interrupted_job, decoded_files
):
    assert (
        "exif is false, but the journal was written with true"
        in run_cli(*GENERATE, "--output=out", "--ignore_exif")[0]
    )
    assert (
        "windows_per_size is 9, but"
        in run_cli(*GENERATE, "--output=out", "--windows_per_size=9")[0]
    )
    assert run_cli(*GENERATE, "--output=out", "--ignore_exif", "--overwrite")[0] == 0
    assert len(decoded_files) == 4


@pytest.mark.slow
def test_generate_running_job_holds_lock_and_resumes_after_kill(
    run_cli, photo_paths, decoded_files
):
    for index in range(30):
        shutil.copy(photo_paths["a.v2"], f"photos/{index}.jpg")
    program = """
import threading
from proposal_jax.cli.main import main
from proposal_jax.proposal_files import generate, journal
journal._COMMIT_INTERVAL_SECONDS = 0
read_views = generate.read_views
generate.read_views = lambda model, path, exif: (
    threading.Event().wait(300) if path.endswith(".tif") else read_views(model, path)
)
main()
"""
    with subprocess.Popen([sys.executable, "-c", program, *GENERATE, "--output=out"]) as job:
        try:
            deadline = time.monotonic() + 300
            while not Path("out.partial").exists() or Path("out.partial").stat().st_size < 100_000:
                assert job.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            assert "another run is writing it" in run_cli(*GENERATE, "--output=out")[0]
        finally:
            job.kill()
    assert not Path("out").exists()
    assert run_cli(*GENERATE, "--output=out")[0] == 0
    assert len(decoded_files) < 30
    run_cli(*GENERATE, "--output=uninterrupted")
    assert Path("out").read_bytes() == Path("uninterrupted").read_bytes()
    assert list_output_files() == [
        "out",
        "uninterrupted",
    ]


def test_generate_full_disk_keeps_committed_rows(run_cli, photo_paths, decoded_files, monkeypatch):
    pj.propose(photo_paths["B"], "cascade")
    monkeypatch.setattr(journal, "_COMMIT_INTERVAL_SECONDS", -1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        status, _ = run_cli(*GENERATE, "--output=out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "out.partial: " in status
    assert not Path("out").exists()
    decoded_files.clear()
    assert run_cli(*GENERATE, "--output=out")[0] == 0
    assert 0 < len(decoded_files) < 4
    assert_equals_propose("out", photo_paths)


def test_merge_complete_shards_equal_unsharded_run(run_cli, photo_paths):
    run_cli(*GENERATE, "--output=unsharded")
    shard_paths = [f"out.{index}-of-3" for index in range(3)]
    for index in range(3):
        run_cli(*GENERATE, "--output=out", f"--shard={index}", "--shards=3")
    run_cli(*GENERATE, "--output=extra", "--shard=1", "--shards=3", "--ignore_exif")
    assert "shard 1 of its 3 is missing" in run_cli("merge", *shard_paths[::2], "--output=out")[0]
    assert "is the same shard" in run_cli("merge", *shard_paths, shard_paths[0], "--output=out")[0]
    assert (
        "exif is false, but out.0-of-3 was written with true"
        in run_cli("merge", *shard_paths[::2], "extra.1-of-3", "--output=out")[0]
    )
    assert run_cli("merge", *shard_paths[::-1], "--output=out")[0] == 0
    assert Path("out").read_bytes() == Path("unsharded").read_bytes()
    assert (
        "also an input"
        in run_cli("convert", "out", "--output=out", "--format=mat", "--overwrite")[0]
    )


@pytest.mark.slow
def test_generate_two_hosts_of_two_devices_equal_one_process(run_cli, photo_paths):
    shutil.copy(photo_paths["B"], "photos/extra.png")
    run_cli(*GENERATE, "--output=unsharded.mat")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    hosts = [
        start_command(
            *GENERATE,
            "--output=out.mat",
            coordinator,
            f"--shard={index}",
            "--shards=2",
            environment=devices,
        )
        for index in range(2)
    ]
    for host in hosts:
        output = host.communicate(timeout=300)[1]
        assert host.returncode == 0, output
    assert Path("out.mat").read_bytes() == Path("unsharded.mat").read_bytes()
    assert list_output_files() == ["out.mat", "unsharded.mat"]


def test_evaluate_every_readable_format_equals_library_result(
    run_cli, shapes_dir, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert "pass a split" in run_cli("generate", shapes_dir, "--output=native")[0]
    run_cli("generate", shapes_dir, "--split=test", "--method=cascade", "--output=native")
    dataset = pj.read_voc(shapes_dir, "test")
    boxes = [pj.propose(image.path, "cascade").boxes for image in dataset]
    expected = pj.evaluate(dataset, boxes)["best_overlap"].average_best_overlap(100)
    for name in ("out.json", "out.mat"):
        assert run_cli("convert", "native", f"--output={name}")[0] == 0
    for name, tolerance in (("native", 0.0006), ("out.json", 0.0006), ("out.mat", 0.005)):
        status, output = run_cli("evaluate", name, shapes_dir, "--split=test")
        row = next(line for line in output.splitlines() if line.startswith("| 100 "))
        assert status == 0
        assert float(row.split("|")[5]) == pytest.approx(expected, abs=tolerance)
    assert "lacks 60 of the images" in run_cli("evaluate", "native", shapes_dir, "--split=all")[1]
    assert (
        "none of the annotated images"
        in run_cli("evaluate", "native", shapes_dir, "--split=trainval")[0]
    )


def test_evaluate_third_party_files_use_their_box_conventions(run_cli, photo_paths):
    for name in ("Annotations", "JPEGImages"):
        Path("voc", name).mkdir(parents=True)
    shutil.copy(photo_paths["a.v2"], "voc/JPEGImages/000005.jpg")
    Path("voc/Annotations/000005.xml").write_text(
        format_annotation_xml([("cat", 11, 21, 14, 28, 0)])
    )
    boxes, scores = np.empty((2, 1, 1), object)
    boxes[0, 0] = np.int32([[1, 1, 5, 5], [21, 11, 28, 14]])
    scores[0, 0] = np.float32([0.1, 0.9])
    scipy.io.savemat("external.mat", {"boxes": boxes, "boxScores": scores})
    results = [
        {"image_id": 5, "bbox": [0, 0, 5, 5], "score": 0},
        {"image_id": 5, "bbox": [10, 20, 4, 8], "score": 1},
    ]
    Path("external.json").write_text(json.dumps(results))
    for name in ("external.mat", "external.json"):
        first_row = run_cli("evaluate", name, "voc", "--split=all")[1].splitlines()[4]
        assert first_row.replace(" ", "") == "|1" + "|1.00" * 5 + "|"
    Path("external.json").write_text('{"images": []}')
    assert (
        "external.json: cannot read"
        in run_cli("evaluate", "external.json", "voc", "--split=all")[0]
    )
