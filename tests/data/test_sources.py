import itertools
import json
import tracemalloc
from pathlib import Path

import pytest
from PIL import Image

import proposal_jax as pj
from proposal_jax.data.sources import read_source


def test_read_source_directory_with_images_argument_is_refused(photo_paths):
    assert len(read_source("photos").entries) == len(photo_paths)
    with pytest.raises(pj.InputError, match="photos: is a directory"):
        read_source("photos", images="elsewhere")


def test_read_source_mutually_linked_directories_lists_each_image_once(tmp_path):
    for index in range(8):
        (tmp_path / str(index)).mkdir()
        (tmp_path / f"{index}/a.jpg").touch()
    for index, other in itertools.permutations(range(8), 2):
        (tmp_path / f"{index}/{other}").symlink_to(tmp_path / str(other))
    assert [entry.id for entry in read_source(tmp_path).entries] == [
        f"{index}/a" for index in range(8)
    ]


def test_read_source_directory_takes_every_readable_format(photo, tmp_path):
    suffixes = ["avif", "gif", "jfif", "jp2", "ppm"]
    for suffix in suffixes:
        Image.fromarray(photo[:40, :60]).save(tmp_path / f"{suffix}.{suffix}")
    (tmp_path / "weights.h5").touch()
    items = read_source(tmp_path).entries
    assert [entry.id for entry in items] == suffixes
    assert {pj.read_image(item.path).shape for item in items} == {(40, 60, 3)}


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([], ["a/1", "b/2"]),
        (["/mnt/3.jpg", "/home/other/4.jpg"], ["data/a/1", "data/b/2", "mnt/3", "4"]),
    ],
)
def test_read_source_absolute_paths_give_ids_without_home(tmp_path, monkeypatch, others, expected):
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = [tmp_path / "data/a/1.jpg", tmp_path / "data/b/2.jpg"]
    paths[0].parent.mkdir(parents=True)
    paths[0].touch()
    (tmp_path / "list.txt").write_text("\n".join(f'"{path}"' for path in [*paths, *others]))
    assert [entry.id for entry in read_source(tmp_path / "list.txt").entries] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("video.mp4", b"\0\0\0\x18ftypmp42", "is a video; extract its frames"),
        ("photos.zip", b"PK\3\4\0\0", "is a binary file"),
        ("deep.json", b'{"info":' + b"[" * 10**6, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_read_source_other_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(pj.InputError, match=f"{name}: .*{message}"):
        read_source(tmp_path / name, images=tmp_path)


def test_read_source_coco_polygons_take_under_twice_the_file_size(tmp_path):
    (tmp_path / "a.jpg").touch()
    entry = {"image_id": 1, "bbox": [1, 2, 3, 4], "segmentation": [[123.45] * 100]}
    content = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [entry] * 5000}
    Path(path := tmp_path / "a.json").write_text(json.dumps(content))
    tracemalloc.start()
    try:
        assert len(read_source(path, images=tmp_path).entries) == 1
        assert tracemalloc.get_traced_memory()[1] < 1.5 * path.stat().st_size
    finally:
        tracemalloc.stop()
