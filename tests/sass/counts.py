"""What is counted in one thread's trace."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from assembly import Instruction, Sass
from thread import Thread

# Where the driver puts a kernel's parameters in its bank of constants.
PARAMETERS_AT = {"sm_80": 0x160, "sm_90": 0x210, "sm_90a": 0x210}
CACHE_LINE = 128

Trace = list[tuple[Instruction, bool]]


@dataclass(frozen=True)
class Launch:
    name: str
    ptx: str
    blocks: int
    threads: int
    parameters: bytes
    # For a pruned layer: the words at an address, and its weights times the sites that they serve.
    address: int = 0
    words: Sequence[int] = ()
    products: int = 0


def follow(sass: Sass, architecture: str, launch: Launch, block: int, thread: int) -> Trace:
    sizes = struct.pack("<6I", launch.threads, 1, 1, launch.blocks, 1, 1)
    constants = sizes.ljust(PARAMETERS_AT[architecture], b"\0") + launch.parameters
    specials = {"SR_TID.X": thread, "SR_LANEID": thread % 32, "SR_CTAID.X": block, "SR_CgaCtaId": 0}
    # Hopper's finishers read one word of shared memory: whether a patch has been handed over.
    follower = Thread(
        constants, dict(specials), shared_word=1 if architecture == "sm_90a" else None
    )
    follower.memory = {launch.address + 4 * i: word for i, word in enumerate(launch.words)}
    follower.run(sass)
    return follower.trace


def places_of(trace: Trace, *names: str) -> list[int]:
    return [place for place, (instruction, _) in enumerate(trace) if instruction.name in names]


def stage(trace: Trace) -> Trace:
    """One whole turn of the mainloop, from an MMA to its next execution."""
    products = places_of(trace, "HMMA", "HGMMA")
    turns = [place for place in products if trace[place][0] is trace[products[0]][0]]
    return trace[turns[2] : turns[3] + 1]


def others_per_mma(trace: Trace) -> float:
    turn = stage(trace)[:-1]
    return len(turn) / len(places_of(turn, "HMMA", "HGMMA")) - 1


def longest_run_without_mma(trace: Trace) -> int:
    return max(end - start - 1 for start, end in pairwise(places_of(stage(trace), "HMMA")))


def plain_loads_in_mainloop(trace: Trace) -> int:
    """From the start to the last MMA, the loads that a thread has to wait for itself."""
    mainloop = trace[: places_of(trace, "HMMA")[-1]]
    return sum(acts and instruction.name == "LDG" for instruction, acts in mainloop)


def per_multiplication(trace: Trace) -> float:
    """The instructions to an FFMA, in one turn of the loop that has the first."""
    products = places_of(trace, "FFMA")
    turns = [place for place in products if trace[place][0] is trace[products[0]][0]]
    # A longer turn has been through an outer loop.
    turn = min((trace[start:end] for start, end in pairwise(turns)), key=len)
    return len(turn) / len(places_of(turn, "FFMA"))


def epilogue(trace: Trace) -> Trace:
    """All that follows the last MMA."""
    return trace[places_of(trace, "HMMA")[-1] + 1 :]


def round_trips(trace: Trace) -> int:
    """The longest chain of global loads, each issued after a wait for the one before."""
    finished = 0
    pending = [0] * 8
    for instruction, acts in trace:
        awaited = [trips for bit, trips in enumerate(pending) if instruction.waits_for >> bit & 1]
        finished = max([finished, *awaited])
        if acts and instruction.name == "LDG":
            pending[instruction.scoreboard] = finished + 1
    return finished


def narrowest_access(trace: Trace) -> int:
    """In bytes, among the global loads and stores."""
    sizes = {"U8": 1, "U16": 2, "64": 8, "128": 16}
    accesses = [own for own, acts in trace if acts and own.name in ("LDG", "STG")]
    return min(
        next((sizes[word] for word in own.modifiers if word in sizes), 4) for own in accesses
    )


def code_kibibytes(trace: Trace) -> float:
    """The cache lines of code that are executed."""
    return len({instruction.address // CACHE_LINE for instruction, _ in trace}) * CACHE_LINE / 1024
