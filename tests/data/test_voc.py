import shutil

import numpy as np
import pytest
from synthetic import format_annotation_xml, write_voc

from proposal_jax import InputError, read_voc

OBJECTS = [("cat", 1, 2, 10, 20, 0), ("chèvre", 5, 5, 8, 9, 1)]
XML = format_annotation_xml(OBJECTS)
PART = format_annotation_xml([("head", 3, 3, 4, 4, 0)]).splitlines()[1].replace("object", "part")


@pytest.fixture
def directory(tmp_path):
    pixels = np.zeros((20, 20, 3), np.uint8)
    images = {"b 1.v2": (pixels, OBJECTS), "a": (pixels, [])}
    return write_voc(tmp_path / "voc", images, {"test": list(images)})


@pytest.mark.parametrize(
    "content",
    [
        XML.encode(),
        XML.replace("\n", "\r\n").encode("utf-8-sig"),
        XML.encode("utf-16"),
        XML.replace(">10<", "> 10.0 <").replace("<difficult>0</difficult>", "").encode(),
        XML.replace("<difficult>0<", "<difficult>Unspecified<").encode(),
        XML.replace("<bndbox>", PART + "<bndbox>").encode(),
        XML.replace("<annotation>", '<annotation xmlns="urn:x">').encode(),
    ],
    ids=["clean", "bom-crlf", "utf-16", "loose", "unspecified", "parts", "namespace"],
)
def test_read_voc_xml_variants_give_same_objects(directory, content):
    (directory / "Annotations/b 1.v2.xml").write_bytes(content)
    first, second = read_voc(directory, "test")
    assert first.boxes.tolist() == [[0, 1, 10, 20], [4, 4, 8, 9]]
    assert (first.classes.tolist(), first.difficult.tolist()) == (["cat", "chèvre"], [False, True])
    assert second.boxes.shape == (0, 4)


def test_read_voc_split_and_file_name_variants_are_read(directory):
    (directory / "ImageSets/Main/test.txt").write_bytes("b 1.v2 \r\n\r\na".encode("utf-8-sig"))
    (directory / "JPEGImages/a.jpg").rename(directory / "JPEGImages/a.PNG")
    (directory / "Annotations/._a.xml").write_bytes(b"\0")
    assert [image.path.name for image in read_voc(directory, "test")] == ["b 1.v2.jpg", "a.PNG"]
    assert [image.id for image in read_voc(directory, "all")] == ["a", "b 1.v2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Annotations/a.xml", XML[:60], r"a\.xml: malformed XML"),
        ("Annotations/a.xml", "<html/>", r"a\.xml: not a VOC annotation"),
        ("Annotations/a.xml", XML.replace(">10<", ">nan<"), r"a\.xml: object 1: <xmax> is not"),
        (
            "Annotations/a.xml",
            XML.replace(">8<", ">2<"),
            r"a\.xml: object 2: .* exceeds \(xmax, ymax\), \(2, 9\)",
        ),
        ("Annotations/a.xml", XML.replace("<ymin>2</ymin>", ""), r"object 1 has no <ymin>"),
        ("Annotations/a.xml", XML.replace("object>", "Object>"), r"a\.xml: .* in <Object>"),
        ("ImageSets/Main/test.txt", "a -1\nb 1.v2  1", r"test\.txt: is a class list"),
        ("ImageSets/Main/test.txt", "a\nc", r"c\.xml: no such file"),
        ("ImageSets/Main/test.txt", "a\na", r"test\.txt: lists 'a' more than once"),
        ("ImageSets/Main/test.txt", "\n", "has no images"),
        ("JPEGImages/a.png", "", r"a\.jpg: has the same id as a\.png"),
    ],
)
def test_read_voc_malformed_file_is_named(directory, name, content, message):
    (directory / name).write_text(content, "utf-8")
    with pytest.raises(InputError, match=message):
        read_voc(directory, "test")


def test_read_voc_parent_directory_names_missing_annotations(directory):
    with pytest.raises(InputError, match="has no Annotations directory"):
        read_voc(directory.parent, "test")


@pytest.mark.parametrize(
    ("image_directory", "annotation_directory"),
    [(".", "."), ("images", "Annotations"), ("images", "annotations"), ("images", "images")],
)
def test_read_voc_other_layout_gives_same_objects(
    directory, tmp_path, image_directory, annotation_directory
):
    copy = tmp_path / "copy"
    shutil.copytree(directory / "JPEGImages", copy / image_directory)
    shutil.copytree(directory / "Annotations", copy / annotation_directory, dirs_exist_ok=True)
    _, second = read_voc(copy, "all")
    assert second.path == copy / image_directory / "b 1.v2.jpg"
    assert second.boxes.tolist() == [[0, 1, 10, 20], [4, 4, 8, 9]]


def test_read_voc_split_with_file_names_resolves_ids(directory):
    (directory / "ImageSets/Main/test.txt").write_text("b 1.v2.jpg\nJPEGImages\\a.jpg")
    assert [image.id for image in read_voc(directory, "test")] == ["b 1.v2", "a"]
