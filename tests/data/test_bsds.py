import shutil

import numpy as np
import pytest
import scipy.io

import proposal_jax as pj
from proposal_jax.data.bsds import read_bsds, read_symmax


def test_read_symmax_test_split_has_bsds_val_images_and_thinned_axes(boundary_directories):
    bsds, symmax = boundary_directories
    axes = read_symmax(symmax, bsds, "test")
    contours = read_bsds(bsds, "val")
    assert [example.id for example in axes] == [f"val{index}" for index in range(4)]
    assert [example.id for example in contours] == [example.id for example in axes]
    assert contours[0].ground_truth.shape == (2, 64, 80)
    assert axes[0].ground_truth.sum(axis=1).max() == 1


def test_read_symmax_invalid_labels_name_the_file(boundary_directories, tmp_path):
    bsds = boundary_directories[0]
    symmax = shutil.copytree(boundary_directories[1], tmp_path / "copy")
    path = symmax / "human" / "test" / "gt_val1.mat"
    for corrupt, cause in (
        (lambda: path.write_bytes(path.read_bytes()[:200]), "cannot read the labels"),
        (lambda: scipy.io.savemat(path, {"other": 1}), "it lacks 'gt'"),
        (lambda: scipy.io.savemat(path, {"gt": np.ones((5, 6))}), r"its image has \(64, 80\)"),
    ):
        corrupt()
        with pytest.raises(pj.InputError, match=rf"gt_val1\.mat: .*{cause}"):
            read_symmax(symmax, bsds, "test")
    with pytest.raises(pj.InputError, match="no split 'val'; choose from train, test"):
        read_symmax(symmax, bsds, "val")
    with pytest.raises(pj.InputError, match="groundTruth/val: no such directory"):
        read_bsds(tmp_path, "val")


def test_read_bsds_macos_metadata_files_are_skipped(boundary_directories, tmp_path):
    bsds = shutil.copytree(boundary_directories[0], tmp_path / "copy")
    (bsds / "data" / "groundTruth" / "val" / "._val0.mat").write_bytes(b"\0\5\26\7")
    assert len(read_bsds(bsds, "val")) == 4
