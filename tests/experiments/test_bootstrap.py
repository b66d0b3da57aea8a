import numpy as np
import pytest
from scipy import stats

import proposal_jax as pj
from lib import bootstrap


def evaluate_hits(is_hit, object_count=1):
    """Each image has equal objects, which its boxes match all or not at all."""
    boxes = np.float32([[0, 0, 20, 20]] * object_count)
    flags = np.zeros(object_count, bool)
    dataset = [pj.Annotation("a", None, boxes, flags.astype(str), flags)] * len(is_hit)
    return pj.evaluate(dataset, [boxes + 50 * (not hit) for hit in is_hit], "dollar")["dollar"]


@pytest.mark.parametrize("object_count", [1, 4])
def test_sample_metrics_correlated_objects_give_binomial_interval_over_images(object_count):
    evaluation = evaluate_hits(np.arange(200) < 120, object_count)
    metrics = bootstrap.sample_metrics(evaluation)
    assert metrics["AUC"][0] == pytest.approx(evaluation.area_under_curve(0.7))
    assert metrics["N@50%"][0] == pytest.approx(evaluation.count_for_recall(0.5, 0.7))
    expected = np.divide(stats.binom.interval(0.95, 200, 0.6), 200)
    np.testing.assert_allclose(np.quantile(metrics["R@100"], [0.025, 0.975]), expected, atol=0.011)
    assert bootstrap.format_interval(metrics["N@75%"]) == "-"


def test_tabulate_gains_few_changed_images_give_narrow_paired_interval():
    evaluations = {
        name: evaluate_hits(np.arange(200) < count) for name, count in {"a": 100, "b": 110}.items()
    }
    (row,) = bootstrap.tabulate_gains(evaluations, [("b", "a")])
    estimate, low, high = (float(word.strip("(,)")) for word in row["R@100"].split())
    assert estimate == 0.05
    np.testing.assert_allclose(
        [low, high], np.divide(stats.binom.interval(0.95, 200, 0.05), 200), atol=0.006
    )
