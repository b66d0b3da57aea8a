"""Both stages' solvers against LIBLINEAR, on features of real images."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
import references
from skimage import data
from sklearn.svm import LinearSVC

import proposal_jax as pj
from proposal_jax.methods.cascade.settings import CASCADE_PAPER_SETTINGS
from proposal_jax.training.cascade import fitting, trainer
from proposal_jax.training.job import TrainingJob

COST = 10.0
parametrize_norm = pytest.mark.parametrize("norm", ["l1", "l2"])
parametrize_ranking = pytest.mark.parametrize("ranking", [False, True], ids=["plain", "ranking"])
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def solve_with_liblinear(rows, norm):
    """Minimizes the objective whose margins are `rows @ weights`."""
    signs = np.resize([1.0, -1.0], len(rows))
    solver = LinearSVC(
        penalty=norm,
        C=COST,
        dual=False,
        fit_intercept=False,
        tol=1e-5,
        max_iter=3000,
        random_state=0,
    )
    return solver.fit(rows * signs[:, None], signs).coef_[0]


def make_constraint_rows(positive, negative, pairs):
    if pairs is None:
        return np.vstack([positive, -negative])
    return np.repeat(positive[pairs.positive] - negative[pairs.negative], pairs.counts, axis=0)


def sample_random_pairs(positives, negatives, rng):
    return fitting.sample_pairs(np.zeros(positives, int), np.zeros(negatives, int), 3000, rng)


@pytest.fixture(scope="module")
def problems(voc_dir, tmp_path_factory):
    """The arguments of each stage's solver, when training on VOC with the paper's settings."""
    captured = collections.defaultdict(list)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("fit_filter", "fit_calibration"):
            solver = getattr(fitting, name)

            def record_call(*arguments, name=name, solver=solver):
                captured[name].append(arguments)
                return solver(*arguments)

            patch.setattr(fitting, name, record_call)
        patch.setattr(trainer, "_MAX_CALIBRATION_EXAMPLES", 4000)
        settings = dataclasses.replace(
            CASCADE_PAPER_SETTINGS, min_side=40, negatives=3000, resolution=256
        )
        dataset = pj.read_voc(voc_dir, "trainval")[:296]
        job = TrainingJob(
            dataset=dataset,
            settings=settings,
            key=jax.random.key(0),
            initial_arrays=None,
            load_backbone=None,
            checkpoint_directory=tmp_path_factory.mktemp("checkpoints"),
            progress=lambda items, *_: items,
        )
        trainer.train_cascade(job)
    return captured


@pytest.mark.slow
@parametrize_norm
@parametrize_ranking
def test_fit_filter_voc_problem_matches_liblinear_objective(problems, norm, ranking):
    by_count = sorted(problems["fit_filter"], key=lambda problem: -len(problem[0]))
    for positives, negatives, *_ in (by_count[0], by_count[4], by_count[-1]):
        rng = np.random.default_rng(0)
        pairs = sample_random_pairs(len(positives), len(negatives), rng) if ranking else None
        actual = fitting.fit_filter(positives, negatives, pairs, norm, COST).astype(float)
        rows = make_constraint_rows(
            *(np.c_[features, np.ones(len(features))] for features in (positives, negatives)), pairs
        )
        objectives = [
            references.compute_svm_objective(weights, rows @ weights, norm, COST)
            for weights in (actual, solve_with_liblinear(rows, norm))
        ]
        assert objectives[0] == pytest.approx(objectives[1], rel=0.01)


@pytest.mark.slow
@parametrize_norm
@parametrize_ranking
def test_fit_calibration_voc_problem_matches_liblinear_objective(problems, norm, ranking):
    positives, negatives, _, size_count, *_ = problems["fit_calibration"][0]
    pairs = (
        sample_random_pairs(len(positives[0]), len(negatives[0]), np.random.default_rng(0))
        if ranking
        else None
    )
    actual = np.asarray(
        fitting.fit_calibration(positives, negatives, pairs, int(size_count), norm, COST), float
    )
    # LIBLINEAR penalizes every weight, so large constant features emulate unregularized biases.
    examples = (
        np.c_[np.eye(size_count)[size_index] * responses, np.eye(size_count)[size_index] * 30]
        for size_index, responses in (positives, negatives)
    )
    rows = make_constraint_rows(*examples, pairs)
    objectives = [
        references.compute_svm_objective(weights[:size_count], rows @ weights, norm, COST)
        for weights in (np.r_[actual[:, 0], actual[:, 1] / 30], solve_with_liblinear(rows, norm))
    ]
    assert objectives[0] == pytest.approx(objectives[1], rel=0.01)


def test_fit_filter_l1_norm_gives_exact_zeros_unlike_l2():
    faces = data.lfw_subset()[:, ::3, ::3].reshape(2, 100, -1).astype(np.float32)
    zero_counts = {
        norm: int((fitting.fit_filter(*faces, None, norm, 0.3) == 0).sum()) for norm in ("l1", "l2")
    }
    assert zero_counts["l1"] > 40
    assert zero_counts["l2"] == 0


def test_fit_filter_merged_pairs_matches_repeated_pairs():
    faces = data.lfw_subset()[:, ::5, ::5].reshape(2, 100, -1).astype(np.float32)
    pairs = sample_random_pairs(8, 8, np.random.default_rng(0))
    assert pairs.counts.sum() == 3000
    assert len(pairs.counts) == 64
    indices = (np.repeat(column, pairs.counts) for column in pairs[:2])
    repeated_pairs = fitting.Pairs(*indices, np.ones(3000, int))
    actual = fitting.fit_filter(*faces, pairs, "l2", 1e-3)
    expected = fitting.fit_filter(*faces, repeated_pairs, "l2", 1e-3)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_fit_calibration_size_dependent_thresholds_separates_examples():
    size_index = np.array([0, 0, 1, 1], np.int32)
    positive_responses = np.float32([[3], [4], [-20], [-21]])
    negative_responses = np.float32([[0], [1], [-17], [-18]])
    calibration = fitting.fit_calibration(
        (size_index, positive_responses), (size_index, negative_responses), None, 2, "l2", 1000
    )
    # The maximum-margin solutions are v - 2 and -v - 19.
    np.testing.assert_allclose(calibration, [[1, -2], [-1, -19]], rtol=0.01)


def test_sample_pairs_several_images_pairs_within_each_image():
    positives = np.array([0, 2, 2, 5])
    negatives = np.array([2, 1, 0, 2, 7])
    positive, negative, _ = fitting.sample_pairs(
        positives, negatives, 200, np.random.default_rng(0)
    )
    assert np.column_stack([positive, negative]).tolist() == [
        [0, 2],
        [1, 0],
        [1, 3],
        [2, 0],
        [2, 3],
    ]
    no_pairs = fitting.sample_pairs(positives[3:], negatives, 9, np.random.default_rng(0))
    assert not fitting.fit_filter(np.ones((1, 4)), np.ones((5, 4)), no_pairs, "l2", COST).any()
