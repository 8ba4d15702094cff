"""From one kernel's PTX to its SASS."""

import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION = re.compile(
    r"/\*(?P<address>\w{4,})\*/\s+(?:@(?P<guard>\S+)\s+)?(?P<opcode>[\w.]+)\s*(?P<operands>[^;]*);"
    r"\s*/\* \w+ \*/\s*/\* (?P<upper_word>\w+) \*/"
    r"|^(?P<label>[.$\w]+):",
    re.MULTILINE,
)


class Rejected(Exception):
    """ptxas has found an error."""


@dataclass(frozen=True)
class Assembled:
    cubin: bytes
    # Warnings, and remarks such as that a wgmma was serialised.
    remarks: str
    seconds: float


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str
    name: str
    modifiers: list[str]
    operands: list[str]
    # Its result is tracked by this scoreboard, and it first waits for those in the mask.
    scoreboard: int
    waits_for: int


@dataclass(frozen=True)
class Sass:
    instructions: list[Instruction]
    labels: dict[str, int]


def assemble(ptxas: Path, ptx: str, architecture: str, *flags: str) -> Assembled:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "in.ptx"), Path(folder, "out.cubin")
        source.write_text(ptx)
        cubin.touch()
        started = time.perf_counter()
        call: list[str | Path] = [ptxas, "-arch", architecture, *flags, source, "-o", cubin]
        done = subprocess.run(call, capture_output=True, text=True)
        if done.returncode:
            raise Rejected(done.stderr)
        return Assembled(
            cubin.read_bytes(), done.stdout + done.stderr, time.perf_counter() - started
        )


def disassemble(nvdisasm: Path, cubin: bytes) -> Sass:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        listing = subprocess.check_output([nvdisasm, "-c", "-hex", "-ndf", file.name], text=True)
    sass = Sass([], {})
    for found in INSTRUCTION.finditer(listing):
        if found["label"]:
            sass.labels[found["label"]] = len(sass.instructions)
            continue
        name, *modifiers = found["opcode"].split(".")
        upper_word = int(found["upper_word"], 16)
        sass.instructions.append(
            Instruction(
                address=int(found["address"], 16),
                guard=found["guard"] or "PT",
                name=name,
                modifiers=modifiers,
                operands=re.split(r",\s*", found["operands"].replace(".reuse", "").strip()),
                scoreboard=upper_word >> 46 & 7,
                waits_for=upper_word >> 52 & 63,
            )
        )
    return sass
