"""Code that the scripts in `experiments/` share. It is not installed."""

from pathlib import Path

SCRIPTS_DIRECTORY = Path(__file__).resolve().parents[1]
