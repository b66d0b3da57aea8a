"""Everything that release 0.4.0 documented still exists.

The expected names are literals, so that a rename fails here. Never remove one to make a test pass.
"""

import dataclasses
import inspect
import json
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from absl import app  # noqa: F401  (defines its flags outside of any flagsaver)
from absl.flags import FLAGS
from absl.testing import flagsaver
from PIL import Image

import proposal_jax as pj
from proposal_jax.cli.main import main

ROOT = Path(__file__).parents[1]

# Each function's positional parameters, in order, and its keyword parameters.
FUNCTIONS = {
    "propose": ("image method max_proposals", "labels"),
    "propose_many": ("images method max_proposals", "batch_size"),
    "rank": ("image boxes method", ""),
    "refine": ("image boxes method", "sort"),
    "load": ("method max_proposals", "settings trunk_dir working_size"),
    "load_network": ("network", "trunk_dir"),
    "contour_and_symmetry": ("image network", "working_size"),
    "thin": ("strength size", ""),
    "superpixels": ("image count", ""),
    "read_image": ("image exif", ""),
    "draw": ("image boxes", ""),
    "draw_matches": ("image boxes objects iou", ""),
    "draw_superpixels": ("image labels", ""),
    "draw_maps": ("image maps", ""),
    "train": ("data_dir output key", "split start images"),
    "read_voc": ("folder split", ""),
    "read_coco": ("annotations images", ""),
    "evaluate": ("dataset proposals protocols", ""),
    "Annotation": ("id path boxes classes difficult", ""),
    "PaddedProposals": ("boxes scores valid", ""),
    "Proposals": ("boxes scores", ""),
    "ProposalFile": ("path", ""),
    "Model": ("params features candidates scorer select", "segmenter trained_on"),
}
OTHER_NAMES = "CascadeSettings RefinedSettings InputError"

CASCADE_SETTINGS = """eta min_side stretch staggered colour resolution filter_size margin nms_radius
    nms_rounds windows_per_size segments overlap classes stage1_solver stage2_solver stage1_cost
    stage2_cost positives negatives min_positives shared_negatives mirror balance_objects"""
REFINED_SETTINGS = f"""{CASCADE_SETTINGS} input_side cascade_boxes cell_boxes passes variants
    nms_threshold nms_penalty epochs step_images learning_rate reuse unlabelled_weight"""
SAS_SETTINGS = """search spaces mixes superpixel_counts felzenszwalb adaptive tighten expansions
    nms_threshold nms_penalty"""
CONTOUR_SYMMETRY_SETTINGS = f"""{SAS_SETTINGS} network sharpen kappa hollow combination
    symmetry_weight region_weight windows nudges"""
NETWORK_SETTINGS = """trunk frozen turns optimiser contour_rate symmetry_rate weight_decay
    positive_weight side_weight batch_size crop consensus contours_on_val reuse pool"""
METHOD_SETTINGS = {
    "cascade": CASCADE_SETTINGS,
    "cascade_paper": CASCADE_SETTINGS,
    "refined": REFINED_SETTINGS,
    "sas": SAS_SETTINGS,
    "contour_symmetry": CONTOUR_SYMMETRY_SETTINGS,
}
SETTING_VALUES = {
    "search": "fast quality contours",
    "spaces": "lab hsv rgi hue intensity",
    "mixes": "all no_colour size fill balanced contour contour_strong contour_size contour_colour",
    "combination": "sigmoids product",
    "stage1_solver": "l1 l2 l1_ranking l2_ranking",
    "stage2_solver": "l1 l2 l1_ranking l2_ranking",
}
METHODS = "contour_symmetry contour_symmetry_vgg16 sas cascade cascade_paper refined"
PROTOCOLS = "best_overlap dollar hosang coco"
FORMATS = "detectron2 detectron1 mmdetection mat coco npy"

METHOD_FLAGS = f"""method max_proposals working_size trunk_dir {CONTOUR_SYMMETRY_SETTINGS}
    resolution nms_radius nms_rounds windows_per_size input_side cascade_boxes cell_boxes passes
    variants"""
COMMAND_FLAGS = {
    "propose": f"{METHOD_FLAGS} draw draw_count",
    "generate": f"""{METHOD_FLAGS} output format overwrite split images ignore_exif smallest_side
        largest_side widest_aspect shard shards coordinator distributed""",
    "convert": "output format overwrite",
    "merge": "output format overwrite",
    "evaluate": "split protocol",
    "maps": "draw thin network trunk_dir working_size",
    "train": f"method output overwrite split images start trunk_dir {REFINED_SETTINGS}",
}
EVALUATION_FLAGS = f"workdir overwrite method {REFINED_SETTINGS} {CONTOUR_SYMMETRY_SETTINGS}"
SCRIPT_FLAGS = {
    "voc07": f"{EVALUATION_FLAGS} data_dir split protocol train seed train_split limit preset",
    "coco": f"{EVALUATION_FLAGS} annotations images",
    "unseen": f"{EVALUATION_FLAGS} data_dir",
    "boundaries": "bsds_dir symmax_dir workdir branch networks thresholds split limit",
    "train_scsdn": f"""bsds_dir symmax_dir workdir output overwrite recipe save_every hold_out
        {NETWORK_SETTINGS}""",
    "ablation": "data_dir workdir limit",
    "benchmark": """data_dir annotations workdir limit methods max_proposals peers peer_python
        bing_model latency throughput counts batches output""",
    "benchmark_files": "data_dir",
    "benchmark_maps": "photo",
    "benchmark_stages": "photo",
    "cascade_speed": "data_dir workdir",
    "cascade_sweep": "data_dir workdir nms_rounds calibration_images",
    "class_specific": "data_dir workdir",
}
SCRIPT_FLAG_VALUES = [
    ("voc07", "preset", "closest_to_paper"),
    ("voc07", "protocol", "best_overlap dollar hosang"),
    ("boundaries", "branch", "contour symmetry"),
    ("train_scsdn", "recipe", "light vgg16 paper"),
    ("benchmark", "peers", "bing edge_boxes selective_search selective_search_quality prior"),
]
METRICS_KEYS = """counts iou_thresholds recall average_recall average_best_overlap
    mean_average_best_overlap area_under_curve count_for_recall per_class"""
BOXES = np.float32([[0, 0, 10, 10], [5, 5, 20, 20]])


def find_missing(expected, actual):
    """Returns the words of the string `expected` that are not in the collection `actual`."""
    return [name for name in expected.split() if name not in actual]


def get_parameter_names(function):
    return list(inspect.signature(function).parameters)


def read_help(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([command, "--help"])
    assert exit_info.value.code == 0
    return capsys.readouterr().out


def read_script_flags(script):
    """Returns the absl flags, by name, that exist once the script has defined its own."""
    with flagsaver.flagsaver():
        runpy.run_path(str(ROOT / "experiments" / f"{script}.py"))
        return {name: FLAGS[name] for name in FLAGS}


def trace_batch(apply, params):
    return jax.eval_shape(apply, params, np.zeros((1, 64, 64, 3), np.uint8), np.int32([[64, 64]]))


def test_package_released_names_are_exported():
    expected = " ".join([*FUNCTIONS, OTHER_NAMES])
    assert find_missing(expected, pj.__all__) == []
    assert find_missing(expected, dir(pj)) == []
    assert issubclass(pj.InputError, ValueError)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_released_parameters_keep_names_and_order(name):
    positional, keyword = (names.split() for names in FUNCTIONS[name])
    signature = inspect.signature(getattr(pj, name))
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(*positional, **dict.fromkeys(keyword))  # raises TypeError on a mismatch


def test_proposals_released_attributes_slice_and_print():
    first = pj.Proposals(BOXES, np.float32([2, 1]))[:1]
    assert first.boxes.tolist() == [[0, 0, 10, 10]]
    assert first.scores.tolist() == [2]
    assert "10.0" in str(first)


def test_model_released_attributes_exist():
    model = pj.load("cascade")
    expected = "apply params replace features candidates scorer select segmenter trained_on"
    assert find_missing(expected, dir(model)) == []
    assert get_parameter_names(model.apply)[:4] == ["params", "images", "sizes", "labels"]


def test_model_stages_released_signatures_trace():
    model = pj.load("cascade")

    def run_stages(params, images, sizes):
        features = model.features(params, images[0], sizes[0])
        boxes, valid = model.candidates(features)
        candidates = pj.PaddedProposals(boxes, model.scorer(features, boxes), valid)
        return features.image, features.size, model.select(candidates, 7)

    image, size, output = trace_batch(run_stages, model.params)
    assert image.shape == (64, 64, 3)
    assert size.shape == (2,)
    assert output.boxes.shape == (7, 4)


@pytest.mark.slow
def test_default_features_released_attributes_exist():
    model = pj.load()
    features = trace_batch(
        lambda params, images, sizes: model.features(params, images[0], sizes[0]), model.params
    )
    assert find_missing("image size contour symmetry", dir(features)) == []


@pytest.mark.slow
def test_network_released_outputs_unpack_as_pairs():
    network = pj.load_network("light")
    contour, symmetry = trace_batch(network.apply, network.params)
    assert contour.shape == symmetry.shape == (1, 64, 64)
    strength, normal = jax.eval_shape(jax.vmap(pj.thin), contour, np.int32([[64, 64]]))
    assert strength.shape == normal.shape == (1, 64, 64)


@pytest.mark.parametrize("method", METHOD_SETTINGS)
def test_method_released_settings_exist(method):
    fields = dataclasses.fields(pj.load(method).settings)
    assert find_missing(METHOD_SETTINGS[method], [field.name for field in fields]) == []


def test_settings_classes_released_fields_exist():
    assert find_missing(CASCADE_SETTINGS, get_parameter_names(pj.CascadeSettings)) == []
    assert find_missing(REFINED_SETTINGS, get_parameter_names(pj.RefinedSettings)) == []


@pytest.mark.parametrize("name", SETTING_VALUES)
def test_setting_released_values_are_accepted(name):
    settings = pj.CascadeSettings() if name.endswith("solver") else pj.load().settings
    for word in SETTING_VALUES[name].split():
        value = (word,) if name in ("spaces", "mixes") else word
        assert getattr(dataclasses.replace(settings, **{name: value}), name) == value


@pytest.mark.parametrize(
    ("load", "expected"), [(pj.load, METHODS), (pj.load_network, "light vgg16")]
)
def test_load_unknown_name_lists_released_names(load, expected):
    """Checks the names without downloading VGG-16."""
    with pytest.raises(pj.InputError) as error_info:
        load("unknown")
    assert find_missing(expected, re.findall(r"\w+", str(error_info.value))) == []


@pytest.mark.parametrize("protocol", PROTOCOLS.split())
def test_evaluation_released_protocol_has_methods_and_metrics_keys(protocol):
    annotation = pj.Annotation("id", None, BOXES, np.array(["cat", "dog"]), np.zeros(2, bool))
    result = pj.evaluate([annotation], [BOXES], [protocol])[protocol]
    assert annotation.path is None
    assert result.recall(1, iou=0.5) == 0.5
    assert result.average_recall(2) == 1
    assert result.per_class()["cat"].recall(1, 0.7) == 1
    assert "|" in result._repr_markdown_()
    assert find_missing(METRICS_KEYS, result.summarize()) == []


def test_proposal_file_released_attributes_exist():
    with pj.ProposalFile(ROOT / "tests/stored/proposals_1/photos.proposals") as proposal_file:
        image_id = next(iter(proposal_file))
        assert isinstance(proposal_file[image_id], pj.Proposals)
        assert proposal_file.record(image_id)


def test_cli_outputs_released_keys_exist(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    Image.new("RGB", (64, 64)).save("images/a.png")
    main(["propose", "images/a.png", "--method=cascade"])
    assert find_missing("image boxes scores trained_on", json.loads(capsys.readouterr().out)) == []
    main(["generate", "images", "--output=a.proposals", "--method=cascade"])
    with pj.ProposalFile("a.proposals") as proposal_file:
        expected = "trained_on method settings max_proposals filter exif version"
        assert find_missing(expected, proposal_file.about) == []


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_released_flags_exist(command, capsys):
    flags = re.findall(r"^ +--(\w+)", read_help(command, capsys), re.MULTILINE)
    assert find_missing(COMMAND_FLAGS[command], flags) == []


@pytest.mark.parametrize(
    ("command", "flag", "expected"),
    [
        ("generate", "format", FORMATS),
        ("convert", "format", FORMATS),
        ("merge", "format", FORMATS),
        ("evaluate", "protocol", PROTOCOLS),
    ],
)
def test_command_released_flag_values_exist(command, flag, expected, capsys):
    choices = re.search(rf"--{flag} \{{(.*?)\}}", read_help(command, capsys))[1]
    assert find_missing(expected, choices.split(",")) == []


@pytest.mark.parametrize("script", SCRIPT_FLAGS)
def test_script_released_flags_exist(script):
    assert find_missing(SCRIPT_FLAGS[script], read_script_flags(script)) == []


@pytest.mark.parametrize(("script", "flag", "expected"), SCRIPT_FLAG_VALUES)
def test_script_released_flag_values_exist(script, flag, expected):
    assert find_missing(expected, read_script_flags(script)[flag].parser.enum_values) == []


def test_repository_released_paths_and_entry_point_exist():
    weights = [path.name for path in (ROOT / "proposal_jax/weights").iterdir()]
    assert find_missing("cascade cascade_paper refined scsdn_light scsdn_vgg16", weights) == []
    assert (ROOT / "experiments/tour.ipynb").is_file()
    assert re.search(r"^ +proposal-jax = ", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
