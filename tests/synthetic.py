"""Small VOC-format data sets that tests make for themselves."""

import json

import numpy as np
import scipy.io
import tifffile
from PIL import Image

SMALL_SETTINGS = {
    "min_side": 80,
    "negatives": 600,
    "positives": 300,
    "resolution": 64,
    "stage1_cost": 1,
}


def format_annotation_xml(objects):
    """Objects are (name, xmin, ymin, xmax, ymax, difficult)."""
    body = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox><xmin>{x0}</xmin>"
        f"<ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for name, x0, y0, x1, y1, difficult in objects
    )
    return f"<annotation>\n{body}</annotation>\n"


def write_voc(directory, images, splits):
    """`images` maps an id to (pixels, objects); `splits` maps a split to its ids."""
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (directory / part).mkdir(parents=True)
    for name, (pixels, objects) in images.items():
        Image.fromarray(pixels).save(directory / "JPEGImages" / f"{name}.jpg", quality=95)
        (directory / "Annotations" / f"{name}.xml").write_text(
            format_annotation_xml(objects), "utf-8"
        )
    for split, names in splits.items():
        (directory / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names) + "\n", "utf-8")
    return directory


def write_coco(path, dataset, extra=()):
    """The data set's labels as a COCO file, with any `extra` annotations."""
    content = {
        "images": [{"id": n, "file_name": image.path.name} for n, image in enumerate(dataset)],
        "annotations": [
            {"image_id": n, "bbox": [x0, y0, x1 - x0, y1 - y0], "category_id": name}
            for n, image in enumerate(dataset)
            for (x0, y0, x1, y1), name in zip(image.boxes.tolist(), image.classes, strict=True)
        ],
        "categories": [{"id": "tall", "name": "person"}, {"id": "wide", "name": "bench"}],
    }
    content["annotations"] += extra
    path.write_text(json.dumps(content))
    return path


def write_12_bit_tiff(path, values):
    """Packs `[H, W]` values, two in three bytes. W must be even."""
    first, second = values.astype(np.uint32).reshape(-1, 2).T
    packed = np.stack([first >> 4, (first & 15) << 4 | second >> 8, second & 255], axis=1)
    tifffile.imwrite(path, packed.astype(np.uint8).reshape(len(values), -1), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(values.shape[1])
        tiff.pages[0].tags["BitsPerSample"].overwrite(12)


def write_shapes(directory):
    """Each image holds one tall and one wide block, on noise."""
    rng = np.random.default_rng(0)
    images = {}
    for index in range(80):
        height, width = rng.integers(150, 200, 2)
        pixels = rng.integers(40, 70, (height, width, 3), dtype=np.uint8)
        objects = []
        for slot, kind in zip(rng.permutation(2), ("tall", "wide"), strict=True):
            long = rng.integers(56, 70)
            short = rng.integers(26, 34)
            h, w = (long, short) if kind == "tall" else (short, long)
            x = slot * (width // 2) + rng.integers(width // 2 - w)
            y = rng.integers(height - h)
            pixels[y : y + h, x : x + w] = rng.integers(130, 256, 3)
            objects.append((kind, x + 1, y + 1, x + w, y + h, 0))
        images[f"{index:03}"] = pixels, objects
    names = list(images)
    return write_voc(directory, images, {"trainval": names[:60], "test": names[60:]})


def write_boundary_datasets(root, count=4):
    """Tiny BSDS500 and SYMMAX300 directories: bright bars, with their outlines and their axes."""
    random = np.random.default_rng(0)
    for split, axes_split in (("train", "train"), ("val", "test"), ("test", None)):
        image_directory, outlines = (
            root / "BSDS500" / "data" / kind / split for kind in ("images", "groundTruth")
        )
        axes = root / "SYMMAX300" / "human" / str(axes_split)
        for directory in (image_directory, outlines, axes)[: 3 if axes_split else 2]:
            directory.mkdir(parents=True)
        for index in range(count):
            image = np.full((64, 80, 3), 40, np.uint8)
            outline, axis = np.zeros((2, 64, 80), np.uint8)
            top = random.integers(8, 36)
            left = random.integers(4, 16)
            image[top : top + 17, left : left + 60] = random.integers(150, 256, 3)
            outline[top : top + 17, left : left + 60] = 1
            outline[top + 1 : top + 16, left + 1 : left + 59] = 0
            axis[top + 8 : top + 10, left + 8 : left + 52] = 1
            cells = np.empty((1, 2), object)
            cells[0] = [{"Segmentation": outline, "Boundaries": outline}] * 2
            Image.fromarray(image).save(image_directory / f"{split}{index}.jpg", quality=95)
            scipy.io.savemat(outlines / f"{split}{index}.mat", {"groundTruth": cells})
            if axes_split:
                scipy.io.savemat(axes / f"gt_{split}{index}.mat", {"gt": axis})
    return root / "BSDS500", root / "SYMMAX300"
