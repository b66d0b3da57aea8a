import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]


def test_wheel_outside_checkout_runs_and_omits_experiments(photo, tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    shutil.copytree(ROOT / "proposal_jax", source / "proposal_jax")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"proposal_jax"}
    Image.fromarray(photo).save(tmp_path / "cat.png")

    completed = subprocess.run(
        [
            sys.executable,
            "-c",
            "import proposal_jax.cli.main as c; print(c.__file__); c.main()",
            "propose",
            "cat.png",
            "--method=cascade",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stderr
    location, result = completed.stdout.splitlines()
    assert Path(location).is_relative_to(site)
    assert len(json.loads(result)["boxes"]) == 1000
