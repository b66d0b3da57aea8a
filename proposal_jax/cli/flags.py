"""Derives command-line flags from settings dataclasses, for the commands and the scripts."""

import argparse
import dataclasses
import fractions
import typing
from collections.abc import Mapping
from typing import Any

from proposal_jax.caching.models import load_cached_model
from proposal_jax.core.filtering import DISTINCT_FILTER, BoxFilter, make_box_filter
from proposal_jax.core.model import Model
from proposal_jax.core.settings import get_field_types
from proposal_jax.registry import DEFAULT_METHOD, METHODS, get_default_settings, load

TRUNK_DIR_HELP = "The directory of the pretrained backbone weights. Default: download them."
SPLIT_HELP = "For VOC, a list in ImageSets/Main; for YOLO, a subdirectory; or all."

_FILTER_SETTINGS = {"filter": BoxFilter()}
_KEYWORD_LITERALS = {"true": True, "false": False, "none": None}


def get_setting_fields(methods: Mapping[str, Any]) -> dict[str, dataclasses.Field]:
    """Returns the fields of all settings in `methods`, by name, for `parse_setting_flags`.

    Methods that share a field name share its flag, so the fields must have the same type.
    """
    return {
        field.name: field for settings in methods.values() for field in dataclasses.fields(settings)
    }


SETTING_FIELDS = get_setting_fields(get_default_settings())


def describe_setting_flags(methods: Mapping[str, Any], training: bool = True) -> dict[str, str]:
    """Returns the help text of every setting's flag, for any flag library.

    Args:
        methods: the default settings, by method name.
        training: whether to include the settings that require training.

    Returns:
        By flag name, each method's help after its name, as in `sas: A. refined: B.` A flag whose
        help is the same for all `methods` has no names.
    """
    methods_by_help: dict[str, dict[str, list[str]]] = {}
    for method, settings in methods.items():
        for field in dataclasses.fields(settings):
            if training or not field.metadata["requires_training"]:
                variants = methods_by_help.setdefault(field.name, {})
                variants.setdefault(field.metadata["help"], []).append(method)
    return {
        name: " ".join(
            text if len(method_names) == len(methods) else f"{', '.join(method_names)}: {text}"
            for text, method_names in variants.items()
        )
        for name, variants in methods_by_help.items()
    }


def parse_setting_flags(
    flag_values: Mapping[str, Any], fields: Mapping[str, dataclasses.Field] = SETTING_FIELDS
) -> dict[str, Any]:
    """Returns the parsed `flag_values` whose names are in `fields`, except those that are None."""
    return {
        name: parse_setting(field, flag_values[name])
        for name, field in fields.items()
        if flag_values.get(name) is not None
    }


def add_flags_from_help(
    parser: argparse.ArgumentParser,
    title: str,
    help_texts: Mapping[str, str],
    description: str | None = None,
) -> None:
    """Adds a group with one string flag per entry of `describe_setting_flags`."""
    group = parser.add_argument_group(title, description)
    for name, text in help_texts.items():
        group.add_argument(f"--{name}", metavar="X", help=text.replace("%", "%%"))


def add_setting_flags(
    parser: argparse.ArgumentParser, methods: Mapping[str, Any], training: bool
) -> None:
    """Adds the flags of `describe_setting_flags(methods, training)`."""
    help_texts = describe_setting_flags(methods, training)
    add_flags_from_help(parser, "settings", help_texts, "The defaults depend on the method.")


def add_method_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `load_model_from_flags` reads."""
    parser.add_argument(
        "--method",
        default=DEFAULT_METHOD,
        help=f"{', '.join(METHODS)}, or a model directory. Default: {DEFAULT_METHOD}.",
    )
    parser.add_argument(
        "--max_proposals", type=int, default=1000, help="The max boxes per image. Default: 1000."
    )
    parser.add_argument(
        "--working_size",
        type=int,
        help="Resize images to this long side. Above 500, recall of small objects rises.",
    )
    parser.add_argument("--trunk_dir", help=TRUNK_DIR_HELP)
    add_setting_flags(parser, get_default_settings(), training=False)


def add_filter_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `parse_filter_flags` reads."""
    add_flags_from_help(parser, "box filters", describe_setting_flags(_FILTER_SETTINGS))
    preset = " ".join(
        f"--{name}={value:g}" for name, value in DISTINCT_FILTER.active_limits.items()
    )
    parser.add_argument(
        "--distinct",
        action="store_true",
        help=f"Keep non-overlapping objects: {preset}, unless those flags are given.",
    )


def parse_filter_flags(arguments: argparse.Namespace) -> BoxFilter:
    """Returns the filter that the flags of `add_filter_flags` specify."""
    limits = parse_setting_flags(vars(arguments), get_setting_fields(_FILTER_SETTINGS))
    return make_box_filter(arguments.distinct, **limits)


def load_model_from_flags(arguments: argparse.Namespace) -> Model:
    """Returns the model that the flags of `add_method_flags` specify."""
    settings = parse_setting_flags(vars(arguments)) or None
    model = load_cached_model(arguments.method, settings, arguments.trunk_dir)
    return load(model, arguments.max_proposals, working_size=arguments.working_size)


def parse_setting(field: dataclasses.Field, text: str) -> Any:
    """Returns the value of `text`, or `text` itself for `validate_settings` to reject."""
    field_type = get_field_types(field)[0]
    if typing.get_origin(field_type) is tuple:
        items = [item.strip() for item in text.split(",") if item.strip()]
        return tuple(items if typing.get_args(field_type)[0] is str else map(_parse_literal, items))
    return text if field_type is str else _parse_literal(text)


def _parse_literal(text: str) -> bool | int | float | str | None:
    if text.lower() in _KEYWORD_LITERALS:
        return _KEYWORD_LITERALS[text.lower()]
    try:
        number = fractions.Fraction(text)
        return int(number) if number.denominator == 1 else float(number)
    except (ValueError, ZeroDivisionError, OverflowError):
        return text
