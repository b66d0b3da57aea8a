"""The absl flags and the start-up code that the scripts share."""

import dataclasses
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from absl import flags, logging

from proposal_jax.cli.compilation import enable_compilation_cache, report_compilations
from proposal_jax.cli.flags import (
    SETTING_FIELDS,
    TRUNK_DIR_HELP,
    describe_setting_flags,
    get_setting_fields,
    parse_setting_flags,
)
from proposal_jax.registry import METHODS, get_default_settings

flags.disclaim_key_flags()  # so that a script's --help lists the flags that it defines here

SettingFields = Mapping[str, dataclasses.Field]


def define_setting_flags(
    methods: Mapping[str, Any], excluded: Collection[str] = ()
) -> SettingFields:
    """Defines a string flag for each setting of `methods` not in `excluded`, and returns those."""
    fields = get_setting_fields(methods)
    for name, text in describe_setting_flags(methods).items():
        if name in excluded:
            del fields[name]
        else:
            flags.DEFINE_string(name, None, text)
    return fields


def parse_setting_overrides(fields: SettingFields = SETTING_FIELDS) -> dict[str, Any]:
    """Returns the values of those flags among `fields` that were passed."""
    return parse_setting_flags({name: flags.FLAGS[name].value for name in fields}, fields)


def define_method_flags(default_method: str) -> None:
    """Defines --method, --max_proposals and a flag for every setting of every method."""
    flags.DEFINE_string(
        "method", default_method, f"{', '.join(METHODS)}, or a trained model's directory."
    )
    flags.DEFINE_integer("max_proposals", 5000, "d2: the maximum number of boxes per image.")
    define_setting_flags(get_default_settings())


def define_limit_flag() -> None:
    """Defines --limit."""
    flags.DEFINE_integer("limit", None, "Use only the first LIMIT images.", lower_bound=1)


def define_trunk_dir_flag() -> None:
    """Defines --trunk_dir."""
    flags.DEFINE_string("trunk_dir", None, TRUNK_DIR_HELP)


def define_methods_flag() -> None:
    """Defines --methods."""
    flags.DEFINE_list("methods", list(METHODS), "Method names, or trained models' directories.")


def define_inference_flags() -> None:
    """Defines --limit, --batch_size and --trunk_dir."""
    define_limit_flag()
    flags.DEFINE_integer("batch_size", None, "Default: depends on the device.", lower_bound=1)
    define_trunk_dir_flag()


def define_overlap_flag() -> None:
    """Defines --allow_train_overlap, for a script that could evaluate on training images."""
    flags.DEFINE_bool(
        "allow_train_overlap", False, "Evaluate on training images too, and report their count."
    )


def define_study_flags(split: str = "test") -> None:
    """Defines the flags of a script that caches partial results on a VOC-format directory."""
    flags.DEFINE_string("data_dir", None, "A VOC-format directory.", required=True)
    flags.DEFINE_string(
        "workdir", None, "Output directory for cached results, tables and figures.", required=True
    )
    flags.DEFINE_string("split", split, "The split to evaluate on.")
    flags.DEFINE_bool("overwrite", False, "Recompute and replace the cached results in --workdir.")


def define_sweep_flags(swept_settings: Collection[str]) -> SettingFields:
    """Defines --sizes and a flag for each other cascade setting, and returns those settings."""
    size_counts = ["36", "121", "196"]
    flags.DEFINE_multi_enum(
        "sizes", size_counts, size_counts, "K, the number of window sizes; repeatable."
    )
    return define_setting_flags({"cascade": METHODS["cascade"].settings}, (*swept_settings, "eta"))


def define_calibration_flag() -> None:
    """Defines --calibration_images."""
    flags.DEFINE_integer(
        "calibration_images", 1000, "The number of training images for stage II.", lower_bound=1
    )


def start_script(arguments: Sequence[str]) -> None:
    """Rejects positional `arguments`, hides orbax's info logs and enables the compilation cache."""
    if len(arguments) > 1:
        sys.exit(f"error: unexpected argument {arguments[1]!r}")
    logging.set_verbosity(logging.WARNING)
    enable_compilation_cache()
    report_compilations()
