"""Follows one thread through a kernel's SASS, with a real launch's parameters.

It evaluates only the integer instructions that decide branches. Any other result is unknown, and a
branch on an unknown value is an error. Only where predicates are packed into a register do the
unknown ones count as false.
"""

import operator
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from assembly import Instruction, Sass

WORD = 0xFFFFFFFF
LONGEST_TRACE = 100_000
PREDICATE = re.compile(r"!?U?P[T0-6]$")
ADDRESS = re.compile(r"\[(?P<base>R\d+)\.64(?:\+(?P<offset>-?0x\w+))?\]")


class Unknown(Exception):
    """The value depends on data, or on an instruction that is not evaluated."""


def signed(word: int) -> int:
    return (word & WORD) - (word >> 31 & 1) * 2**32


def following(register: str, distance: int = 1) -> str:
    return re.sub(r"\d+$", lambda number: str(int(number[0]) + distance), register)


def look_up(table: int, a: int, b: int, c: int) -> int:
    """A function of three values, bit by bit, from its truth table."""
    result = 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def packs_a_predicate(instruction: Instruction) -> bool:
    """Whether it sets or clears one bit of a register, as ptxas does when it runs out of them."""
    if instruction.name != "LOP3" or not instruction.operands[2].startswith("0x"):
        return False
    to, source, mask, _, table = instruction.operands[:5]
    changed = int(mask, 16) ^ (WORD if table == "0xc0" else 0)
    return to == source and changed.bit_count() == 1 and changed < 2**16


@dataclass
class Thread:
    constants: bytes
    # The special registers, and later all that have been written; None is an unknown value.
    registers: dict[str, int | None]
    # What every one-word load from shared memory gives, if that is known.
    shared_word: int | None = None
    # The words of global memory that are known, by their addresses.
    memory: dict[int, int] = field(default_factory=dict)
    # The instructions issued, each with whether its guard let it act.
    trace: list[tuple[Instruction, bool]] = field(default_factory=list)

    def run(self, sass: Sass) -> None:
        position = 0
        while len(self.trace) < LONGEST_TRACE:
            instruction = sass.instructions[position]
            position += 1
            # Nothing is really called: sm_80 leaves a long loop in this way.
            if instruction.name in ("BRA", "CALL", "EXIT"):
                taken = self.takes(instruction)
                self.trace.append((instruction, taken))
                if taken and instruction.name == "EXIT":
                    return
                if taken:
                    position = sass.labels[instruction.operands[-1].strip("`()")]
                continue
            acts = True
            if packs_a_predicate(instruction):
                for name in instruction.operands[0], instruction.guard.lstrip("!"):
                    self.registers[name] = self.registers.get(name) or 0
            try:
                acts = bool(self.read(instruction.guard))
                if acts:
                    results = dict(self.evaluate(instruction))
                    self.registers |= {name: value & WORD for name, value in results.items()}
            except Unknown:
                self.forget_results(instruction)
            self.trace.append((instruction, acts))
        raise Unknown(f"the thread is still running at {instruction.address:#x}")

    def takes(self, branch: Instruction) -> bool:
        # A branch for a diverged warp is never taken on the paths that are counted.
        if "DIV" in branch.modifiers:
            return False
        conditions = [branch.guard, *filter(PREDICATE.match, branch.operands)]
        try:
            return all(map(self.read, conditions))
        except Unknown:
            raise Unknown(f"the branch at {branch.address:#x} depends on data") from None

    def forget_results(self, instruction: Instruction) -> None:
        first, *others = instruction.operands
        widths = {"64": 2, "WIDE": 2, "128": 4, "4": 4, "16816": 4, "1688": 4}
        width = max(widths.get(modifier, 1) for modifier in ["", *instruction.modifiers])
        results = [following(first, distance) for distance in range(width)]
        if others and (PREDICATE.match(first) or PREDICATE.match(others[0])):
            results.append(others[0])
        for name in results:
            self.registers[name] = None

    def read(self, operand: str, word: int = 0) -> int:
        """With `word`, a later word of a wide operand."""
        if operand[0] in "!~-":
            value = self.read(operand[1:], word)
            # A negation keeps its carry.
            return {"!": int(not value), "~": value ^ WORD, "-": (value ^ WORD) + 1}[operand[0]]
        if operand.endswith(("PT", "RZ")):
            return int(operand.endswith("PT"))
        if operand.startswith("0x"):
            return int(operand, 16)
        if operand.startswith("c[0x0]["):
            start = sum(map(self.read, operand[7:-1].split("+"))) % 2**32 + 4 * word
            return int.from_bytes(self.constants[start : start + 4], "little")
        # ptxas keeps spare predicates in the bits of a register that it never clears.
        known = self.registers.get(following(operand, word), 0 if operand[0] == "R" else None)
        if known is None:
            raise Unknown
        return known

    def load(self, operand: str) -> int:
        found = ADDRESS.search(operand)
        if not found:
            raise Unknown
        base = self.read(found["base"]) | self.read(found["base"], 1) << 32
        word = self.memory.get(base + int(found["offset"] or "0", 16))
        if word is None:
            raise Unknown
        return word

    def evaluate(self, instruction: Instruction) -> Iterator[tuple[str, int]]:
        """Each register that the instruction sets, with its value."""
        modifiers, (to, *sources) = instruction.modifiers, instruction.operands
        values = (self.read(name) for name in sources if not PREDICATE.match(name))
        as_typed = (lambda word: word & WORD) if "U32" in modifiers else signed
        match instruction.name.removeprefix("U"):
            case "MOV" | "S2R" | "S2UR" | "R2UR":
                yield to, next(values)
            case "CS2R":
                yield from ((to, next(values)), (following(to), 0))
            case "LDC":
                yield to, next(values) & (0xFFFF if "U16" in modifiers else WORD)
                if "64" in modifiers:
                    yield following(to), self.read(sources[0], 1)
            case "HFMA2" if sources[:2] == ["-RZ", "RZ"]:
                halves = struct.pack("<ee", float(sources[3]), float(sources[2]))
                yield to, int.from_bytes(halves, "little")
            case "SHFL" if "IDX" in modifiers:
                yield sources[0], self.read(sources[1])
            case "LDS" if not modifiers and self.shared_word is not None:
                yield to, self.shared_word
            case "LDG" if set(modifiers) <= {"E", "CONSTANT"}:
                yield to, self.load(sources[0])
            case "SYNCS" | "SETMAXREG" if PREDICATE.match(to):
                yield to, 1
            case "IMAD" | "IADD3" | "VIADD" | "LEA":
                yield from self.add(instruction)
            case "IMNMX" | "VIMNMX" | "VIADDMNMX":
                *addends, other = values
                choose = min if self.read(sources[-1]) else max
                yield to, choose(as_typed(sum(addends)), as_typed(other))
            case "SEL":
                yield to, self.read(sources[0] if self.read(sources[2]) else sources[1])
            case "LOP3":
                register, *operands = sources if PREDICATE.match(to) else [to, *sources]
                a, b, c, table = map(self.read, operands[:4])
                result = look_up(table, a, b, c) & WORD
                yield from ((to, int(result != 0)), (register, result))
            case "PLOP3":
                a, b, c, table = map(self.read, sources[1:5])
                yield to, look_up(table, a, b, c) & 1
            case "ISETP":
                a, b = map(as_typed, values)
                holds = getattr(operator, modifiers[0].lower())(a, b)
                if "EX" in modifiers and a == b:
                    holds = self.read(sources[4])
                join = "or_" if "OR" in modifiers else "xor" if "XOR" in modifiers else "and_"
                yield to, getattr(operator, join)(int(holds), self.read(sources[3]))
            case "SHF":
                low, distance, high = values
                pair = (signed(high) if "S32" in modifiers else high) << 32 | low
                pair = pair << distance if "L" in modifiers else pair >> distance
                yield to, pair >> 32 if "HI" in modifiers else pair
            case "PRMT":
                low, selectors, high = values
                pool = struct.pack("<II", low, high)
                yield to, sum(pool[selectors >> 4 * i & 7] << 8 * i for i in range(4))
            case "VOTEU":
                yield to, self.read(sources[-1])
            case "P2R":
                mask = self.read(sources[2])
                bits = sum((self.registers.get(f"P{i}") or 0) << i for i in range(7))
                yield to, (self.registers.get(sources[1]) or 0) & ~mask | bits & mask
            # These three start a division.
            case "I2F" if "RP" in modifiers:
                yield to, int.from_bytes(struct.pack("<f", next(values)), "little")
            case "MUFU" | "F2I" if modifiers[0] in ("RCP", "FTZ"):
                (number,) = struct.unpack("<f", struct.pack("<I", next(values)))
                inverse = int.from_bytes(struct.pack("<f", 1 / (number or 1)), "little")
                yield to, inverse if instruction.name == "MUFU" else int(number)
            case _:
                raise Unknown

    def add(self, instruction: Instruction) -> Iterator[tuple[str, int]]:
        modifiers, (to, *sources) = instruction.modifiers, instruction.operands
        terms = [name for name in sources if not PREDICATE.match(name)]
        values = list(map(self.read, terms))
        carries_in = sources[sources.index(terms[0]) + len(terms) :]
        total = sum(map(self.read, carries_in)) if "X" in modifiers else 0
        if instruction.name.endswith("IMAD"):
            a, b = (value & WORD if "U32" in modifiers else signed(value) for value in values[:2])
            total += a * b + values[2]
            if "WIDE" in modifiers or "HI" in modifiers:
                total += self.read(terms[2], 1) << 32
            if "WIDE" in modifiers:
                yield following(to), total >> 32
            total >>= 32 if "HI" in modifiers else 0
        elif instruction.name.endswith("LEA") and "HI" in modifiers:
            high = signed(values[0]) >> 31 if "SX32" in modifiers else values[2]
            total += ((high << 32 | values[0]) << values[-1] >> 32 & WORD) + values[1]
        elif instruction.name.endswith("LEA"):
            total += (values[0] << values[-1] & WORD) + values[1]
        else:
            total += sum(values)
        yield to, total
        for index, carry in enumerate(sources[: sources.index(terms[0])]):
            yield carry, int(total >> 32 > index)
