import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import make_random_boxes
from skimage import data

import proposal_jax as pj
from proposal_jax.inference.preprocessing import pad_batch, resize_long_side
from proposal_jax.ops.boxes import box_area, box_iou


@pytest.fixture
def crops(photo):
    return [photo[: 100 + 30 * n, 20 * n :] for n in range(5)]


@pytest.mark.parametrize("batch_size", [None, 3])
def test_propose_many_any_batch_size_equals_propose(crops, batch_size):
    for image, proposals in zip(
        crops, pj.propose_many(iter(crops), "cascade", batch_size=batch_size), strict=True
    ):
        np.testing.assert_array_equal(proposals.boxes, pj.propose(image, "cascade").boxes)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_propose_many_failure_yields_earlier_results(crops, batch_size):
    def failing_source():
        yield from crops[:4]
        raise RuntimeError("the camera is gone")

    for source, message in (
        ([*crops[:4], "absent.jpg", crops[4]], "absent.jpg"),
        (failing_source(), "camera"),
    ):
        results = []
        with pytest.raises((pj.InputError, RuntimeError), match=message):
            results.extend(pj.propose_many(source, "cascade", batch_size=batch_size))
        assert len(results) == 4


def test_propose_many_reused_buffer_gives_every_frame(photo):
    frames = [np.roll(photo, 40 * n, axis=1) for n in range(6)]
    buffer = photo.copy()

    def video():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for frame, proposals in zip(frames, pj.propose_many(video(), "cascade"), strict=True):
        np.testing.assert_array_equal(proposals.boxes, pj.propose(frame, "cascade").boxes)


def test_replace_scorer_decides_order_and_compiles_once(crops):
    traces = []

    def largest_first(features, boxes):
        traces.append(features.image.shape)
        return box_area(boxes)

    model = pj.load("cascade").replace(scorer=largest_first)
    for image in crops:
        proposals = pj.propose(image, model, max_proposals=20)
        assert proposals.boxes[0].tolist() == [0, 0, image.shape[1], image.shape[0]]
    assert len(traces) == 1


def test_replace_candidates_any_boxes_are_scored():
    image = np.full((300, 400, 3), 30, np.uint8)
    image[60:160, 100:240] = (220, 180, 40)
    boxes = jnp.array([[260.0, 190, 390, 290], [100, 60, 240, 160]])
    model = pj.load("cascade").replace(candidates=lambda _: (boxes, jnp.ones(2, bool)))
    np.testing.assert_array_equal(pj.propose(image, model).boxes, boxes[::-1])


def test_propose_loaded_model_keeps_count_and_settings(photo):
    assert len(pj.propose(photo, pj.load("cascade", 1500))) == 1500
    assert len(pj.propose(photo, pj.load("cascade", settings={"windows_per_size": 1}))) <= 44


def test_proposals_slice_and_print(photo):
    proposals = pj.propose(photo, "cascade")
    assert (len(proposals[:3]), len(proposals[4]), len(proposals[proposals.scores > np.inf])) == (
        3,
        1,
        0,
    )
    assert str(proposals).startswith("1000 proposals")
    assert len(str(proposals).splitlines()) == 13


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda image: pj.propose(image, "casade"), "casade: neither .* cascade"),
        (lambda image: pj.propose(image, max_proposals=0), "max_proposals"),
        (lambda image: pj.propose(image, max_proposals=10**9), "max_proposals"),
        (lambda image: pj.propose_many(image), "several images"),
        (lambda image: pj.propose_many("photo.jpg"), "several images"),
        (lambda image: pj.propose_many([image], batch_size=0), "batch_size"),
        (lambda image: pj.load("cascade", settings={"eta": 0.5}), "eta.* training"),
        (lambda image: pj.load().apply(None, image[None] / 255, np.ones((1, 2), int)), "uint8"),
        (lambda image: pj.load().apply(None, image[None], np.ones(2, int)), "sizes"),
        (
            lambda image: pj.propose(image, pj.load("cascade").replace(scorer=lambda _, b: b)),
            "scorer",
        ),
        (lambda image: pj.load("sas", settings={"search": "contours"}), "sas has no contours"),
        (lambda image: pj.load("sas", settings={"spaces": ["cmyk"]}), "spaces must be among"),
        (lambda image: pj.load("sas", settings={"superpixel_counts": [10**6]}), "from 2 to 3000"),
        (lambda image: pj.load(settings={"network": "nowhere"}), "nowhere: neither"),
        (lambda image: pj.load(trunk_dir="nowhere"), "nowhere: has no model.safetensors"),
        (lambda image: pj.propose(image, "cascade", labels=image[:, :, 0]), "takes no labels"),
        (lambda image: pj.propose(image, "sas", labels=image[1:, :, 0]), "as large as the image"),
        (lambda image: pj.propose(image, "sas", labels=image[:, :, 0] / 2), "must be integer"),
        (lambda image: pj.rank(image, [1, 2, 3, 4], "cascade"), r"must be \[N, 4\]"),
        (lambda image: pj.rank(image, [[0, 0, 1, 1], [50, 50, 20, 20]], "cascade"), "box 1 is"),
        (lambda image: pj.rank(image, [[0, 0, np.nan, 1]], "cascade"), "box 0 is"),
    ],
)
def test_api_invalid_argument_is_named(photo, call, message):
    with pytest.raises(pj.InputError, match=message):
        call(photo)


def test_propose_many_100_sizes_share_one_program(photo):
    traces = []

    def candidates(features):
        traces.append(features.image.shape)
        return jnp.array([[0.0, 0, 1, 1]]), jnp.ones(1, bool)

    model = pj.load("cascade").replace(candidates=candidates)
    large = np.tile(photo, (3, 2, 1))
    images = (large[: 400 + n, : 790 - n // 2] for n in range(0, 500, 5))
    assert sum(map(len, pj.propose_many(images, model))) == 100
    assert len(traces) == 1


def test_propose_larger_working_size_finds_small_and_large_objects():
    image = np.full((900, 1700, 3), 40, np.uint8)
    corners = np.random.default_rng(0).integers(0, 40, (12, 2)) + np.array(
        [[x, y] for x in range(300, 1700, 370) for y in (30, 370, 480)]
    )
    objects = np.float32([*np.hstack([corners, corners + 22]), [200, 600, 1100, 850]])
    for x0, y0, x1, y1 in objects.astype(int):
        image[y0:y1, x0:x1] = 230, 200, 60
    plain, tiled = (
        pj.propose(image, pj.load("cascade", working_size=side)) for side in (500, 1700)
    )
    assert (box_iou(objects[:-1], plain.boxes).max(axis=1) < 0.5).all()
    assert (box_iou(objects, tiled.boxes).max(axis=1) >= 0.5).all()
    assert (tiled.boxes >= 0).all()
    assert (tiled.boxes[:, 2:] <= [1700, 900]).all()
    assert len(tiled) == 1000
    assert (np.diff(tiled.scores) <= 0).all()


@pytest.mark.parametrize("method", ["contour_symmetry", "refined"])
def test_replace_scorer_ranking_holds_at_any_scale(photo, method):
    candidates = make_random_boxes(np.random.default_rng(0), 200, 300)

    def propose(scale):
        model = pj.load(method).replace(
            features=lambda params, image, size: None,
            candidates=lambda _: (jnp.asarray(candidates), jnp.ones(200, bool)),
            scorer=lambda _, boxes: scale * box_area(boxes),
        )
        return pj.propose(photo, model).boxes

    boxes = propose(2.0**-20)
    assert len(boxes) > 150
    assert (np.diff(box_area(boxes)) <= 0).all()
    np.testing.assert_array_equal(propose(2.0**10), boxes)


def test_replace_scorer_with_explicit_select_keeps_penalty():
    model = pj.load()
    assert model.replace(scorer=min, select=model.select).select.penalty == 7


def test_scorer_returning_nan_raises(photo):
    def score(features, boxes):
        return jnp.log(boxes[:, 0] - 100)

    model = pj.load("cascade").replace(scorer=score)
    batch = photo[None], np.array([photo.shape[:2]])
    for call in (
        lambda: pj.propose(photo, model),
        lambda: pj.rank(photo, [[0, 0, 9, 9]], model),
    ):
        with pytest.raises(pj.InputError, match="the scorer returned NaN"):
            call()
    assert np.isnan(jax.jit(model.apply)(model.params, *batch).scores).all()


@pytest.mark.parametrize("has_labels", [False, True])
def test_apply_canvas_over_500_reduces_as_propose_does(has_labels):
    seen = {}

    def extract_features(params, image, size, labels=None):
        seen.update(image=image, size=size, labels=labels)

    model = pj.load().replace(
        features=extract_features,
        candidates=lambda _: (jnp.array([[0.0, 0, 500, 333]]), jnp.ones(1, bool)),
        scorer=lambda _, boxes: jnp.zeros(1),
        max_proposals=1,
    )
    image = data.coffee().repeat(2, axis=0).repeat(2, axis=1)
    batch, sizes = pad_batch([image], (900, 1300), 1)
    labels = np.arange(900 * 1300).reshape(1, 900, 1300) if has_labels else None
    assert model.apply(None, batch, sizes, labels).boxes.tolist() == [[[0, 0, 1200, 800]]]
    assert seen["image"].shape == (500, 500, 3)
    assert seen["size"].tolist() == [333, 500]
    expected = resize_long_side(image, 500).astype(int)
    np.testing.assert_allclose(seen["image"][:333], expected, atol=1)
    if has_labels:
        np.testing.assert_array_equal(seen["labels"][:333].ravel(), np.arange(333 * 500))


def test_propose_many_batch_is_no_larger_than_job(run_cli, photo_paths, monkeypatch):
    batch_sizes = []

    def record_batch(images, shape, batch_size):
        batch_sizes.append(batch_size)
        return pad_batch(images, shape, batch_size)

    monkeypatch.setattr("proposal_jax.inference.preprocessing.pad_batch", record_batch)
    photo_paths.pop("B").unlink()
    assert len(list(pj.propose_many(iter(photo_paths.values()), "cascade", batch_size=65536))) == 3
    assert (
        run_cli("generate", "photos", "--method=cascade", "--output=out", "--batch_size=65536")[0]
        == 0
    )
    assert batch_sizes == [3, 3]
    with pytest.raises(pj.InputError, match="from 1 to 1024, not 65536"):
        next(pj.propose_many(itertools.repeat("a.jpg"), "cascade", batch_size=65536))


def test_propose_forked_after_use_raises_naming_spawn():
    program = """
import multiprocessing, numpy as np, proposal_jax as pj

def call_in_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return len(pool.apply_async(function, arguments).get(120))
        except RuntimeError as error:
            return "spawn" in str(error) and "refused"

image = np.zeros((50, 50, 3), np.uint8)
print(call_in_fork(pj.thin, image[..., 0] / 1))
pj.load("cascade")
for function in (pj.propose, pj.superpixels, pj.contour_and_symmetry, pj.read_image):
    print(call_in_fork(function, image))
"""
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert completed.stdout.split() == ["2", *["refused"] * 3, "50"], completed.stderr
