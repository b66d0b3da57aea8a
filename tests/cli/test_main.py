import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from synthetic import SMALL_SETTINGS

import proposal_jax as pj
from proposal_jax.cli.main import main


@pytest.fixture
def image_path(photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(photo).save("image.png")
    return "image.png"


@pytest.mark.slow
def test_propose_subprocess_prints_draws_and_fills_user_cache(image_path, photo, tmp_path):
    environment = {
        name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"
    }
    environment |= {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home/cache")}
    command = [
        sys.executable,
        "-m",
        "proposal_jax",
        "propose",
        image_path,
        "--method=cascade",
        "--draw=out.png",
    ]
    completed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    record = json.loads(completed.stdout)
    expected = pj.propose(photo, "cascade")
    np.testing.assert_allclose(record["boxes"], expected.boxes, atol=0.006)
    assert "box labels" in record["trained_on"]
    x0, y0, x1, _ = expected.boxes[0].astype(int)
    assert np.asarray(Image.open("out.png"))[y0, (x0 + x1) // 2].tolist() == [255, 51, 51]
    assert list((tmp_path / "home").glob("**/proposal_jax/*"))


@pytest.mark.slow
def test_propose_default_method_uses_no_box_labels(image_path, photo, capsys):
    main(["propose", image_path])
    expected = pj.propose(photo, "contour_symmetry").boxes
    np.testing.assert_allclose(json.loads(capsys.readouterr().out)["boxes"], expected, atol=0.006)
    assert "box labels" not in pj.load().trained_on


def test_main_help_lists_every_command(run_cli):
    status, output = run_cli("--help")
    assert status == 0
    for command in ("propose", "generate", "convert", "merge", "evaluate", "maps", "train"):
        assert f"\n    {command} " in output
        assert run_cli(command, "--help")[0] == 0


def test_propose_several_images_give_one_line_and_drawing_per_image(image_path, tmp_path, capsys):
    main(
        [
            "propose",
            image_path,
            image_path,
            "--draw=out.jpg",
            "--max_proposals=10",
            "--method=cascade",
        ]
    )
    lines = capsys.readouterr().out.splitlines()
    assert [len(json.loads(line)["scores"]) for line in lines] == [10, 10]
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out-1.jpg", "out-2.jpg"]


@pytest.mark.slow
def test_train_output_directory_is_accepted_as_method(image_path, shapes_dir, capsys):
    flags = [f"--{name}={value}" for name, value in SMALL_SETTINGS.items()]
    main(["train", str(shapes_dir), "--split=all", "--output=model", *flags])
    assert "shapes all (80 images" in capsys.readouterr().out
    main(["propose", image_path, "--method=model", "--max_proposals=3"])
    assert len(json.loads(capsys.readouterr().out)["boxes"]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("propose absent.jpg", "absent.jpg: cannot read the image: No such file"),
        ("propose image.png --draw=./image.png", "is also an input"),
        ("propose image.png --draw=out.txt", "out.txt: a drawing needs"),
        ("propose image.png --draw=missing/out.png", "missing: no such directory"),
        ("propose image.png --method=.", ".: not a model directory"),
        ("propose image.png --method=cascade --nms_radius=wide", "nms_radius must be a number"),
        ("propose image.png --nms_radius=0.2", "unknown setting 'nms_radius'"),
        ("propose image.png --trunk_dir=missing", "missing: has no model.safetensors"),
        ("train . --output=m --method=sas", "cannot train 'sas'"),
        ("train image.png --output=m", "a COCO file also needs"),
        ("train . --output=m --images=.", ".: is not a COCO file"),
        ("train . --output=m --start=sas", "sas: neither a model directory nor a trained method"),
        ("train . --output=m --start=cascade --method=refined", "start is a 'cascade'"),
        ("train . --output=m --start=cascade --eta=0.5", "fine-tuning cannot change eta"),
        ("propose image.png --method=refined --input_side=100", "a multiple of 32"),
        ("train missing --output=m", "missing: no such "),
    ],
)
def test_main_invalid_input_exits_with_one_line(image_path, arguments, message):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    assert message in exit_info.value.code
    assert "\n" not in exit_info.value.code


@pytest.mark.parametrize("thin", [False, True])
@pytest.mark.slow
def test_maps_drawing_has_image_and_both_maps(image_path, photo, thin):
    main(["maps", image_path, "--draw=out.png", *["--thin"] * thin])
    image_panel, *panels = np.hsplit(np.asarray(Image.open("out.png")), 3)
    np.testing.assert_array_equal(image_panel, photo)
    for panel, strength in zip(panels, pj.contour_and_symmetry(photo), strict=True):
        expected = pj.thin(strength).strength if thin else strength
        np.testing.assert_allclose(1 - panel[:, :, 0] / 255, expected, atol=0.003)
    with pytest.raises(SystemExit, match="is also an input"):
        main(["maps", image_path, f"--draw={image_path}"])
