"""The entry point of the `proposal-jax` command."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence

import jax

import proposal_jax as pj
from proposal_jax.cli.commands import (
    compare,
    convert,
    evaluate,
    generate,
    inspect,
    maps,
    propose,
    train,
)
from proposal_jax.cli.common import exit_on_bad_input
from proposal_jax.cli.compilation import enable_compilation_cache, report_compilations

_COMMAND_MODULES = propose, generate, convert, inspect, evaluate, compare, maps, train
_GC_THRESHOLD = 100_000  # net allocations between two collections


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of all commands."""
    parser = argparse.ArgumentParser("proposal-jax", description=pj.__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMAND_MODULES:
        for name, description in module.DESCRIPTIONS.items():
            subparser = subparsers.add_parser(name, help=description, description=description)
            subparser.set_defaults(run_command=module.run_command)
            module.add_arguments(subparser)
    return parser


def _tune_process() -> None:
    """Saves time in tracing and at exit, by settings that suit only a process of our own."""
    gc.freeze()  # the imported modules' objects are never garbage
    gc.set_threshold(_GC_THRESHOLD)
    jax.config.update("jax_traceback_in_locations_limit", 0)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command in `argv`, or in `sys.argv` by default."""
    arguments = build_parser().parse_args(argv)
    if argv is None:
        _tune_process()
    enable_compilation_cache()
    report_compilations()
    with exit_on_bad_input():
        try:
            arguments.run_command(arguments)
        except BrokenPipeError:  # a consumer such as `head` closed the pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(130)
