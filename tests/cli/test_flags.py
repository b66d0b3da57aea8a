"""The flags that are derived from settings."""

import argparse
import dataclasses

from proposal_jax.cli import flags
from proposal_jax.core.settings import get_field_types, inference_field, settings_field
from proposal_jax.registry import get_default_settings


@dataclasses.dataclass(frozen=True)
class FirstSettings:
    penalty: float = inference_field(1.0, "Drops 5% per overlap.")
    epochs: int = settings_field(1, "Passes over the data.")


@dataclasses.dataclass(frozen=True)
class SecondSettings:
    penalty: float = inference_field(1.0, "Scales the IoU.")


METHODS = {"a": FirstSettings(), "b": SecondSettings(), "c": FirstSettings()}


def test_describe_setting_flags_shared_name_has_help_of_every_method():
    assert flags.describe_setting_flags(METHODS) == {
        "penalty": "a, c: Drops 5% per overlap. b: Scales the IoU.",
        "epochs": "a, c: Passes over the data.",
    }


def test_describe_setting_flags_one_method_has_no_prefix():
    assert flags.describe_setting_flags({"b": SecondSettings()}) == {"penalty": "Scales the IoU."}


def test_add_setting_flags_inference_omits_training_settings():
    parser = argparse.ArgumentParser()
    flags.add_setting_flags(parser, METHODS, training=False)
    assert "5%" in parser.format_help()
    assert "--epochs" not in parser.format_help()
    values = vars(parser.parse_args(["--penalty=1/4"]))
    assert flags.parse_setting_flags(values, flags.get_setting_fields(METHODS)) == {"penalty": 0.25}


def test_setting_fields_shared_name_has_one_type():
    for settings in get_default_settings().values():
        for field in dataclasses.fields(settings):
            assert get_field_types(field)[0] == get_field_types(flags.SETTING_FIELDS[field.name])[0]
