"""Runs the code blocks of the README and docs/, and resolves their links."""

import argparse
import itertools
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
import pytest
from absl import app  # noqa: F401  (defines its flags outside of any flagsaver)
from absl.flags import FLAGS
from absl.testing import flagsaver
from PIL import Image
from synthetic import write_voc

import proposal_jax as pj
from proposal_jax.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
# These Python blocks compile only the cascade. All others are in the slow tier.
QUICK_SECTIONS = {
    "docs/usage.md#usage",
    "docs/usage.md#swapping-a-stage",
    "docs/formats.md#pycocotools",
    "docs/formats.md#native-format",
    "docs/evaluation.md#from-python",
}


class CodeBlock(NamedTuple):
    section: str  # "page#anchor"
    source: str


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def list_anchors(markdown):
    """Returns the anchor that GitHub derives from each heading."""
    headings = HEADING.findall(CODE_BLOCK.sub("", markdown))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_code_blocks(language):
    blocks = []
    for page in PAGES:
        markdown = read_page(page)
        for match in CODE_BLOCK.finditer(markdown):
            if match[1] == language:
                anchor = list_anchors(markdown[: match.start()])[-1]
                blocks.append(CodeBlock(f"{page}#{anchor}", match[2]))
    return blocks


def expand_braces(word):
    match = re.fullmatch(r"(.*)\{(.*)\}", word)
    return [match[1] + item for item in match[2].split(",")] if match else [word]


def split_commands(script):
    """Returns the words of each command, expanding braces and `for` loops, without redirection."""
    commands = []
    variable = None
    for line in script.replace("\\\n", " ").splitlines():
        if loop := re.fullmatch(r"for (\w+) in (.+); do", line):
            variable = loop[1]
            values = loop[2].split()
            continue
        if line == "done":
            variable = None
            continue
        lines = [line.replace(f"${variable}", value) for value in values] if variable else [line]
        for expanded_line in lines:
            words = shlex.split(expanded_line, comments=True)
            words = itertools.takewhile(lambda word: word != ">", words)
            for is_separator, command in itertools.groupby(words, lambda word: word == "&&"):
                if not is_separator:
                    commands.append([item for word in command for item in expand_braces(word)])
    return commands


def list_commands(prefix):
    return [
        pytest.param(command, id=block.section)
        for block in list_code_blocks("sh")
        for command in split_commands(block.source)
        if " ".join(command).startswith(prefix)
    ]


def list_links(page):
    """Returns the relative targets of the page's links and images."""
    prose = CODE_BLOCK.sub("", read_page(page))
    targets = re.findall(r"\]\(([^)]+)\)", prose) + re.findall(r'src="([^"]+)"', prose)
    return [target for target in targets if "://" not in target]


def is_link_valid(page, target):
    relative_path, _, anchor = target.partition("#")
    path = (ROOT / page).parent / relative_path if relative_path else ROOT / page
    return path.exists() and (not anchor or anchor in list_anchors(read_page(path)))


def create_image():
    """Returns a 320x320 image of a rectangle on noise."""
    pixels = np.random.default_rng(0).integers(40, 70, (320, 320, 3), dtype=np.uint8)
    pixels[30:260, 40:210] = 220, 140, 60
    return pixels


def write_images(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_image()).save(path)


def write_voc_directory(directory):
    example = create_image(), [("cat", 41, 31, 210, 260, 0)]
    image_ids = [f"{index:06}" for index in range(6)]
    write_voc(Path(directory), dict.fromkeys(image_ids, example), {"test": image_ids})


def write_coco_results():
    write_images("val2017/1.jpg")
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "iscrowd": 0}
    dataset = {
        "info": {},
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "annotations": [annotation | {"bbox": [40, 30, 170, 230], "area": 170 * 230}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    Path("instances_val2017.json").write_text(json.dumps(dataset))
    source = ["instances_val2017.json", "--images=val2017"]
    main(["generate", *source, "--output=val.json", "--method=cascade"])


def write_proposal_file():
    write_images("photos/cats/001.jpg")
    main(["generate", "photos", "--output=photos.proposals", "--method=cascade"])


def copy_backbone_weights():
    """Downloads the file at the first URL of docs/maps.md, or copies it from the hub's cache."""
    url_pattern = r"huggingface\.co/(\S+)/resolve/(\w+)/(model\.safetensors)"
    repository, revision, name = re.search(url_pattern, read_page("docs/maps.md")).groups()
    Path("trunks").mkdir()
    shutil.copy(huggingface_hub.hf_hub_download(repository, name, revision=revision), "trunks")


# For each path that a Python block reads, the function that creates it.
INPUT_WRITERS = {
    "photo.jpg": lambda: write_images("photo.jpg"),
    "a.jpg": lambda: write_images("a.jpg", "b.jpg"),
    "aerial.jpg": lambda: Image.fromarray(create_image()[:80]).save("aerial.jpg"),
    "my_data": lambda: write_voc_directory("my_data"),
    "VOCdevkit/VOC2007": lambda: write_voc_directory("VOCdevkit/VOC2007"),
    "val.json": write_coco_results,
    "photos.proposals": write_proposal_file,
    "photos": lambda: write_images("photos/cats/001.jpg"),
    "trunks": copy_backbone_weights,
}
PYTHON_BLOCKS = list_code_blocks("python")
IMPORTS = next(block.source for block in PYTHON_BLOCKS if block.section == "docs/usage.md#usage")


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(
            block,
            id=block.section,
            marks=() if block.section in QUICK_SECTIONS else pytest.mark.slow,
        )
        for block in PYTHON_BLOCKS
    ],
)
def test_python_block_with_synthetic_inputs_runs(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, write_input in INPUT_WRITERS.items():
        if f'"{path}"' in block.source:
            write_input()
    namespace = {}
    if block.section.startswith("docs/"):  # the README's example has its own imports
        exec(IMPORTS, namespace)
    exec(compile(block.source, block.section, "exec"), namespace)
    for name, value in namespace.items():
        if isinstance(value, pj.Proposals):
            assert len(value) > 0, name
    if "gradient" in namespace:
        assert np.all(np.abs(namespace["gradient"]) > 0)


class ArgumentsParsedError(Exception):
    """Stops `main` between parsing and running a command."""


@pytest.mark.parametrize("command", list_commands("proposal-jax "))
def test_cli_parser_documented_command_is_accepted(command, monkeypatch, capsys):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments, **options):
        raise ArgumentsParsedError(parse_args(*arguments, **options))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(ArgumentsParsedError):
        main(command[1:])

    # argparse also accepts a prefix of a flag, which would hide a renamed one.
    with pytest.raises(SystemExit):
        main([command[1], "--help"])
    defined_flags = set(re.findall(r"--\w+", capsys.readouterr().out))
    assert {word.partition("=")[0] for word in command if word.startswith("--")} <= defined_flags


@pytest.mark.parametrize("command", list_commands("python experiments/"))
def test_script_parser_documented_command_is_accepted(command):
    with flagsaver.flagsaver():
        runpy.run_path(str(ROOT / command[1]))  # defines the flags, and does not call main
        assert FLAGS(command[1:]) == [command[1]]


@pytest.mark.parametrize("page", PAGES)
def test_links_relative_targets_and_anchors_resolve(page):
    assert [target for target in list_links(page) if not is_link_valid(page, target)] == []


def test_readme_links_include_every_page():
    linked_pages = {target.partition("#")[0] for target in list_links("README.md")}
    assert set(PAGES) - linked_pages == {"README.md"}


def test_quick_sections_each_have_a_python_block():
    assert QUICK_SECTIONS - {block.section for block in PYTHON_BLOCKS} == set()


@pytest.mark.parametrize("prefix", ["proposal-jax ", "python experiments/"])
def test_list_commands_covers_every_section_that_uses_the_prefix(prefix):
    expected = {block.section for block in list_code_blocks("sh") if prefix in block.source}
    assert expected
    assert {command.id for command in list_commands(prefix)} == expected


@pytest.mark.parametrize("target", ["missing.md", "#missing", "speed.md#missing"])
def test_is_link_valid_missing_file_or_anchor_returns_false(target):
    assert not is_link_valid("docs/usage.md", target)


def test_split_commands_loop_braces_and_redirection_are_expanded():
    script = "for n in 1 2; do\n  a --x=$n \\\n --y={p,q}\ndone\nb && c > out  # comment\n"
    assert split_commands(script) == [
        ["a", "--x=1", "--y=p", "--y=q"],
        ["a", "--x=2", "--y=p", "--y=q"],
        ["b"],
        ["c"],
    ]
