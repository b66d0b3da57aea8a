"""Counts the kernel launches in the text of an optimized HLO module."""

import collections
import re
from collections.abc import Mapping
from typing import NamedTuple

from proposal_jax.errors import InputError

LOOP_SCOPE = "counted_loop_"
"""Followed by a loop's index, in the name scope that encloses it."""

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = .*? ([a-z][\w-]*)\(")
_LOOP_NAME = re.compile(rf'op_name="[^"]*?(\w*)[()/]*{LOOP_SCOPE}(\d+)\)*/while"')
_AUTOMATIC_SCOPES = "", "vmap", "body", "closed_call"
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_OPCODES_WITHOUT_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "async-done", "copy-done"),
}


class LaunchCounts(NamedTuple):
    """The launches of one execution.

    Attributes:
        by_loop: those in each data-dependent loop's body and condition, by its name, excluding
            nested data-dependent loops. Those outside of any are under None.
        iterations: the iterations of the data-dependent loops with each name.
    """

    by_loop: collections.Counter[str | None]
    iterations: collections.Counter[str]


def count_launches(hlo: str, iteration_counts: Mapping[int, int]) -> LaunchCounts:
    """Counts a launch per fusion, library call, copy or unfused operation, each time it runs.

    Args:
        hlo: the module's text.
        iteration_counts: how often the body of each data-dependent loop ran in total, by its index.

    Raises:
        InputError: if a data-dependent loop has no `LOOP_SCOPE`.
    """
    computations, entry_name = _parse_computations(hlo)
    # XLA inlines a function once per call, so several loops can share an index.
    copy_counts = collections.Counter(
        int(index)
        for _, index in _LOOP_NAME.findall(
            "\n".join(
                line
                for lines in computations.values()
                for opcode, line in lines
                if opcode == "while"
            )
        )
    )

    def count_computation(name: str, run_count: int, loop_name: str | None) -> LaunchCounts:
        counts = LaunchCounts(collections.Counter(), collections.Counter())
        for opcode, line in computations[name]:
            parts = []
            if opcode == "while":
                parts = count_loop(line, run_count, loop_name)
            elif opcode in ("call", "conditional"):  # the longest branch of a conditional
                callees = computations.keys() & re.findall(r"%[\w.-]+", line)
                branches = [count_computation(callee, run_count, loop_name) for callee in callees]
                parts = [max(branches, key=lambda branch: branch.by_loop.total())]
            elif opcode not in _OPCODES_WITHOUT_KERNEL:
                counts.by_loop[loop_name] += run_count
            for part in parts:
                counts.by_loop.update(part.by_loop)
                counts.iterations.update(part.iterations)
        return counts

    def count_loop(line: str, run_count: int, loop_name: str | None) -> list[LaunchCounts]:
        callees = dict(re.findall(r"(body|condition)=(%[\w.-]+)", line))
        if trip_count := _TRIP_COUNT.search(line):  # the host counts these iterations itself
            return [count_computation(callees["body"], run_count * int(trip_count[1]), loop_name)]
        match = _LOOP_NAME.search(line)
        if not match:
            raise InputError(f"the loop {callees['body']} is data-dependent, but is not counted")
        name, index = "unnamed" if match[1] in _AUTOMATIC_SCOPES else match[1], int(match[2])
        iteration_count = -(-iteration_counts.get(index, 0) // copy_counts[index])
        body = count_computation(callees["body"], iteration_count, name)
        body.iterations[name] += iteration_count
        return [body, count_computation(callees["condition"], iteration_count + run_count, name)]

    return count_computation(entry_name, 1, None)


def _parse_computations(hlo: str) -> tuple[dict[str, list[tuple[str, str]]], str]:
    """Returns each computation's (opcode, line) pairs by its name, and the entry's name."""
    computations: dict[str, list[tuple[str, str]]] = {}
    name = entry_name = ""
    for line in hlo.splitlines():
        if line.startswith(("%", "ENTRY %")):
            name = line.removeprefix("ENTRY ").split()[0]
            computations[name] = []
            entry_name = name if line.startswith("ENTRY") else entry_name
        elif name and (match := _INSTRUCTION.match(line)):
            computations[name].append((match[1], line))
    return computations, entry_name
