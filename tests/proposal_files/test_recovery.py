"""Commands lose no file and no result, whatever interrupts them or exists at their output."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from synthetic import SMALL_SETTINGS

import proposal_jax as pj
from proposal_jax.proposal_files import generate
from proposal_jax.proposal_files.journal import Journal
from proposal_jax.registry import METHODS
from proposal_jax.utils import files

GENERATE = "generate", "photos", "--method=cascade"
COCO_GENERATE = "generate", "a.json", "--method=cascade"


class KilledError(BaseException):
    pass


def raise_killed_error(*_, **__):
    raise KilledError


@contextlib.contextmanager
def kill_at(target, name):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(target, name, raise_killed_error)
        yield


def compute_checksums():
    return {path: files.compute_path_checksum(path) for path in Path().iterdir()}


def write_index(photo_paths):
    names = (path.relative_to("photos").as_posix() for path in photo_paths.values())
    images = [{"id": index, "file_name": name} for index, name in enumerate(names)]
    Path("a.json").write_text(json.dumps({"images": images}))


def assert_equals_uninterrupted_run(run_cli, output="out", *flags):
    run_cli(*GENERATE, "--output=expected", "--overwrite", *flags)
    assert files.compute_path_checksum(output) == files.compute_path_checksum("expected")
    assert not list(Path().glob("*.partial"))
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    "command", [("propose", "--method=cascade"), pytest.param(("maps",), marks=pytest.mark.slow)]
)
def test_draw_onto_another_image_needs_overwrite(run_cli, photo_paths, command):
    target = photo_paths["a.v2"]
    source = photo_paths["B"]
    expected = target.read_bytes()
    assert "already exists" in run_cli(*command, "--draw", target, source)[0]
    assert target.read_bytes() == expected
    assert "is also an input" in run_cli(*command, "--draw", source, source, "--overwrite")[0]
    assert run_cli(*command, "--draw", target, source, "--overwrite")[0] == 0
    assert target.read_bytes() != expected


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "gif", "avif"])
def test_draw_onto_earlier_drawing_replaces_it(run_cli, photo_paths, suffix):
    for source in (photo_paths["B"], photo_paths["sub/c"]):
        assert run_cli("propose", source, "--method=cascade", f"--draw=out.{suffix}")[0] == 0
        assert pj.read_image(f"out.{suffix}").shape == pj.read_image(source).shape


@pytest.mark.parametrize(
    "target", ["JPEGImages/060.jpg", "Annotations/060.xml", "ImageSets/Main/test.txt"]
)
def test_generate_overwrite_onto_data_set_file_is_refused(run_cli, shapes_dir, tmp_path, target):
    path = shutil.copytree(shapes_dir, tmp_path / "voc") / target
    flags = "--split=test", "--method=cascade", f"--output={path}", "--overwrite"
    assert "never replaced" in run_cli("generate", tmp_path / "voc", *flags)[0]
    assert path.read_bytes() == (shapes_dir / target).read_bytes()


def test_convert_overwrite_onto_annotations_is_refused(run_cli, photo_paths):
    write_index(photo_paths)
    run_cli(*GENERATE, "--output=out")
    expected = compute_checksums()
    assert "never replaced" in run_cli("convert", "out", "--output=a.json", "--overwrite")[0]
    assert compute_checksums() == expected


@pytest.mark.parametrize("format", ["proposal_jax", "detectron1", "npy"])
def test_generate_repaired_image_is_the_only_one_computed(
    run_cli, photo_paths, decoded_files, format
):
    content = photo_paths["a.v2"].read_bytes()
    photo_paths["a.v2"].write_bytes(content[:3000])
    command = *GENERATE, "--output=out", f"--format={format}"
    assert "1 of the images could not be read" in run_cli(*command)[0]
    assert "1 of the images could not be read" in run_cli(*command)[0]
    photo_paths["a.v2"].write_bytes(content)
    decoded_files.clear()
    assert run_cli(*command)[0] == 0
    assert decoded_files == ["a.v2.jpg"]
    assert_equals_uninterrupted_run(run_cli, "out", f"--format={format}")


def test_generate_incomplete_output_of_other_images_needs_overwrite(run_cli, photo_paths):
    Path("photos/empty.jpg").touch()
    run_cli(*GENERATE, "--output=out")
    expected = Path("out").read_bytes()
    assert (
        "already exists" in run_cli("generate", "photos/sub", "--method=cascade", "--output=out")[0]
    )
    assert Path("out").read_bytes() == expected


def test_generate_fifo_and_link_to_itself_are_listed_as_unreadable(run_cli, photo_paths):
    os.mkfifo("photos/fifo.jpg")
    Path("photos/loop.jpg").symlink_to("loop.jpg")
    status, output = run_cli(*GENERATE, "--output=out")
    assert "2 of the images could not be read" in status
    assert "fifo.jpg: cannot read the image: not a regular file" in output
    assert "loop.jpg: cannot read the image: Too many levels" in output
    assert len(pj.ProposalFile("out")) == 6


@pytest.mark.parametrize("state", ["stopped", "proposal_jax", "detectron2"])
@pytest.mark.parametrize("damage", ["all_missing", "some_missing", "all_undecodable"])
def test_generate_images_missing_is_refused_with_results_intact(
    run_cli, photo_paths, state, damage
):
    write_index(photo_paths)
    command = *COCO_GENERATE, "--output=out", *[f"--format={state}"] * (state != "stopped")
    with kill_at(generate, "export_proposals") if state == "stopped" else contextlib.nullcontext():
        run_cli(*command, "--images=photos")
    shutil.copytree("photos", "other")
    for path in sorted(Path("other").rglob("*.*"))[damage == "some_missing" :]:
        path.write_bytes(b"") if damage == "all_undecodable" else path.unlink()
    expected = compute_checksums()
    status, _ = run_cli(*command, "--images=other", "--overwrite")
    assert "saved results cannot be read" in status or "none of its images exists" in status
    assert compute_checksums() == expected


def test_generate_linked_drive_unmounted_is_refused(run_cli, photo_paths):
    Path("photos/sub").rename("drive")
    Path("photos/sub").symlink_to("../drive")
    with kill_at(generate, "export_proposals"):
        run_cli(*GENERATE, "--output=out")
    Path("drive").rename("unmounted")
    assert "'sub/c' has saved results" in run_cli(*GENERATE, "--output=out")[0]
    assert not Path("out").exists()


def test_generate_drive_unmounted_during_run_keeps_output(run_cli, photo_paths, monkeypatch):
    run_cli(*GENERATE, "--output=out")
    expected = Path("out").read_bytes()
    begin = Journal.begin_run

    def begin_and_unmount(*arguments):
        begin(*arguments)
        shutil.rmtree("photos/sub")

    monkeypatch.setattr(Journal, "begin_run", begin_and_unmount)
    assert (
        "2 of the images with saved results" in run_cli(*GENERATE, "--output=out", "--overwrite")[0]
    )
    assert Path("out").read_bytes() == expected


@pytest.mark.parametrize("change", ["boxes = substr(boxes, 1, 99)", "width = 7", "boxes = 1"])
def test_generate_damaged_journal_row_is_the_only_one_computed(
    run_cli, photo_paths, decoded_files, change
):
    with kill_at(generate, "export_proposals"):
        run_cli(*GENERATE, "--output=out")
    with contextlib.closing(sqlite3.connect("out.partial", isolation_level=None)) as database:
        database.execute(f"UPDATE images SET {change} WHERE id = 'B'")
    decoded_files.clear()
    assert run_cli(*GENERATE, "--output=out")[0] == 0
    assert decoded_files == ["B.PNG"]
    assert_equals_uninterrupted_run(run_cli)


@pytest.mark.parametrize("stride", [10, pytest.param(1, marks=pytest.mark.slow)])
def test_generate_journal_damaged_anywhere_gives_same_output(
    run_cli, photo_paths, decoded_files, stride
):
    with kill_at(generate, "export_proposals"):
        run_cli(*GENERATE, "--output=out")
    content = np.frombuffer(Path("out.partial").read_bytes(), np.uint8)
    run_cli(*GENERATE, "--output=expected")
    rng = np.random.default_rng(0)
    variants = [content[:-5000], content[:50]]
    for start in range(0, len(content), 4096):
        variants.append(np.where(np.arange(len(content)) // 4096 == start // 4096, 0, content))
    for offset in [*range(0, 112, 4), *rng.choice(np.flatnonzero(content[:20480]), 40)]:
        variants.append(content.copy())
        variants[-1][offset] ^= 1 << int(rng.integers(8))
    variants = variants[::stride]
    decoded_files.clear()
    for index, variant in enumerate(variants):
        Path("out.partial").write_bytes(variant)
        assert run_cli(*GENERATE, "--output=out")[0] == 0, index
        assert Path("out").read_bytes() == Path("expected").read_bytes()
        Path("out").unlink()
    assert len(decoded_files) < len(variants) * len(photo_paths) / 2


def test_generate_users_file_named_like_journal_is_kept(run_cli, photo_paths):
    Path("out.partial").write_text("user data")
    assert "is not a journal" in run_cli(*GENERATE, "--output=out", "--overwrite")[0]
    assert Path("out.partial").read_text() == "user data"


def test_generate_kill_before_cleanup_finishes_with_same_command(
    run_cli, photo_paths, decoded_files
):
    with kill_at(Journal, "mark_finished"):
        run_cli(*GENERATE, "--output=out")
    assert Path("out").exists()
    assert Path("out.partial").exists()
    decoded_files.clear()
    assert run_cli(*GENERATE, "--output=out")[0] == 0
    assert not decoded_files
    assert "already exists" in run_cli(*GENERATE, "--output=out")[0]
    assert_equals_uninterrupted_run(run_cli)


def test_convert_kill_before_cleanup_finishes_with_same_command(run_cli, photo_paths):
    run_cli(*GENERATE, "--output=native")
    with kill_at(Journal, "unregister_outputs"):
        run_cli("convert", "native", "--output=out.mat")
    assert run_cli("convert", "native", "--output=out.mat")[0] == 0
    assert "already exists" in run_cli("convert", "native", "--output=out.mat")[0]
    assert not Path("out.mat.partial").exists()


def test_train_kill_during_save_finishes_with_same_command(shapes_dir, shapes_model, tmp_path):
    output = tmp_path / "model"
    staging_directory = files.get_staging_directory(output)
    shutil.copytree(shapes_model, staging_directory / "run" / "backup")  # between the two renames
    assert pj.load(output).trained_on == pj.load(shapes_model).trained_on
    with pytest.raises(pj.InputError, match="already exists"):
        pj.train(shapes_dir, output, jax.random.key(1), settings=SMALL_SETTINGS)
    pj.train(shapes_dir, output, jax.random.key(0), settings=SMALL_SETTINGS)
    assert list(tmp_path.iterdir()) == [output]


def test_generate_new_release_resumes_unless_results_version_changed(
    run_cli, photo_paths, decoded_files, monkeypatch
):
    with kill_at(generate, "export_proposals"):
        run_cli(*GENERATE, "--output=out")
    decoded_files.clear()
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "99.0")
    with monkeypatch.context() as patch:
        patch.setitem(METHODS, "cascade", METHODS["cascade"]._replace(results_version=99))
        assert "results_version is 99, but" in run_cli(*GENERATE, "--output=out")[0]
    assert run_cli(*GENERATE, "--output=out")[0] == 0
    assert not decoded_files
    assert pj.ProposalFile("out").about["version"] == "99.0"


def test_merge_shards_of_directories_with_same_names_is_refused(run_cli, photo, photo_paths):
    run_cli(*GENERATE, "--output=out", "--shard=0", "--shards=2")
    for path in photo_paths.values():
        Image.fromarray(pj.read_image(path)[::-1]).save(path)
    run_cli(*GENERATE, "--output=out", "--shard=1", "--shards=2")
    assert "another data set" in run_cli("merge", "out.0-of-2", "out.1-of-2", "--output=out")[0]


def test_merge_shard_completed_after_repair_is_accepted(run_cli, photo_paths):
    content = photo_paths["a.v2"].read_bytes()
    photo_paths["a.v2"].write_bytes(content[:3000])
    for rank in range(2):
        run_cli(*GENERATE, "--output=out", f"--shard={rank}", "--shards=2")
    photo_paths["a.v2"].write_bytes(content)
    assert run_cli(*GENERATE, "--output=out", "--shard=1", "--shards=2")[0] == 0
    assert run_cli("merge", "out.0-of-2", "out.1-of-2", "--output=out")[0] == 0
    assert_equals_uninterrupted_run(run_cli)


@pytest.mark.slow
def test_generate_sigterm_under_coordinator_stops_and_resumes(run_cli, photo_paths, decoded_files):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    program = """
import pathlib, time
from proposal_jax.cli.main import main
from proposal_jax.proposal_files import generate
generate.export_proposals = lambda *_: (pathlib.Path("waiting").touch(), time.sleep(300))
main()
"""
    command = *GENERATE, "--output=out", "--shard=0", "--shards=1"
    with subprocess.Popen([sys.executable, "-c", program, *command, coordinator]) as job:
        try:
            deadline = time.monotonic() + 300
            while not Path("waiting").exists():
                assert job.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            job.terminate()
            assert job.wait(60) == -signal.SIGTERM
        finally:
            job.kill()
    assert run_cli(*command)[0] == 0
    assert not decoded_files
