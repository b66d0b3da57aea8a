"""The box conventions of opencv_peer.py, against a fake `cv2`."""

import json
from unittest import mock

import numpy as np
import pytest

import opencv_peer


@pytest.fixture
def fake_cv2(monkeypatch):
    module = mock.Mock(__version__="9.9")
    monkeypatch.setattr(opencv_peer, "cv2", module)
    monkeypatch.setattr(opencv_peer, "contrib", module)
    return module


@pytest.fixture
def run_peer(tmp_path):
    def run_job(peer, paths=("a.jpg",), max_proposals=10):
        job = {"peer": peer, "paths": paths, "max_proposals": max_proposals, "bing_model": "model"}
        (tmp_path / "job.json").write_text(json.dumps(job))
        opencv_peer.main([str(tmp_path / "job.json"), str(tmp_path / "result.npz")])
        with np.load(tmp_path / "result.npz") as result:
            return {name: array.tolist() for name, array in result.items()}

    return run_job


def test_bing_inclusive_corners_converted_and_sorted_by_cost(fake_cv2, run_peer):
    detector = fake_cv2.saliency.ObjectnessBING_create()
    detector.computeSaliency.return_value = True, np.array([[[5, 7, 5, 7]], [[1, 1, 40, 30]]])
    detector.getobjectnessValues.return_value = np.array([[0.9], [0.2]])
    assert run_peer("bing")["boxes"] == [[0, 0, 40, 30], [4, 6, 5, 7]]
    detector.setTrainingPath.assert_called_once_with("model")


def test_bing_unusable_model_exits(fake_cv2, run_peer):
    fake_cv2.saliency.ObjectnessBING_create().computeSaliency.return_value = False, None
    with pytest.raises(SystemExit, match="could not use the model in model"):
        run_peer("bing")


@pytest.mark.parametrize("peer", ["selective_search", "selective_search_quality"])
def test_selective_search_sizes_converted_and_truncated(fake_cv2, run_peer, peer):
    detector = fake_cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    detector.process.return_value = np.array([[0, 0, 40, 30], [4, 6, 1, 2], [9, 9, 9, 9]])
    result = run_peer(peer, paths=["a.jpg", "b.jpg"], max_proposals=2)
    assert result["boxes"] == [[0, 0, 40, 30], [4, 6, 5, 8]] * 2
    assert result["counts"] == [2, 2]
    assert result["version"] == "9.9"
    assert detector.switchToSelectiveSearchQuality.called == peer.endswith("quality")
    assert detector.switchToSelectiveSearchFast.called != peer.endswith("quality")
    fake_cv2.setNumThreads.assert_called_once_with(1)


@pytest.mark.parametrize(("output", "expected"), [([[1, 1, 39, 29]], [[0, 0, 40, 30]]), ((), [])])
def test_edge_boxes_one_based_output_converted(fake_cv2, run_peer, tmp_path, output, expected):
    detector = fake_cv2.ximgproc.createEdgeBoxes.return_value
    detector.getBoundingBoxes.return_value = output, None
    np.savez(tmp_path / "edges.npz", strength=np.ones((30, 40)), normal=np.zeros((30, 40)))
    assert run_peer("edge_boxes", paths=[str(tmp_path / "edges.npz")])["boxes"] == expected
    fake_cv2.ximgproc.createEdgeBoxes.assert_called_once_with(maxBoxes=10)
    strength, normal = detector.getBoundingBoxes.call_args.args
    np.testing.assert_array_equal(strength, np.ones((30, 40), np.float32), strict=True)
    np.testing.assert_array_equal(normal, np.zeros((30, 40), np.float32), strict=True)
