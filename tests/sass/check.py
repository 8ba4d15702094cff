"""Prints the counts of the kernels' SASS beside their budgets, from the output of inputs.rs.

It fails if a count is worse than in reached.json; if ptxas reports anything of any kernel, such as
a spill or a serialised wgmma; or if CUDA 12.0's ptxas cannot read one. Its time is only printed.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import budgets
import counts
from assembly import Assembled, Rejected, assemble, disassemble
from counts import Launch, Trace
from thread import Unknown

REACHED = Path(__file__).with_name("reached.json")
# The digest of the latest kernels that all assembled with no fault. That takes minutes, so it is
# done again only for others.
FAULTLESS = Path(__file__).with_name("faultless.sha256")
# Another compiler makes other code, whose counts are printed and not held to anything.
COMPILER_OF_RECORD = "V13.0.88"
PTXAS_SECONDS_BUDGET = 2


def architectures(ptx: str) -> list[str]:
    return ["sm_90a"] if ".target sm_90a" in ptx else ["sm_80", "sm_90"]


class Inputs:
    def __init__(self) -> None:
        self.kernels: list[str] = []
        self.cases: dict[str, list[Launch]] = {}
        # What a case says of its launches, beyond what the driver sees.
        known: dict[str, Any] = {}
        for line in map(json.loads, sys.stdin):
            if "kernel" in line:
                self.kernels.append(line["kernel"])
            elif "case" in line:
                launches = self.cases[line["case"]] = []
                known = {}
            elif "known" in line:
                known = line["known"]
            else:
                launches.append(Launch(**line | known | {"parameters": bytes(line["parameters"])}))

    def digest(self) -> str:
        return hashlib.sha256("".join(sorted(self.kernels)).encode()).hexdigest()


class Checker:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.assembled = functools.cache(self._assemble)

    def _assemble(self, ptx: str, architecture: str) -> Assembled:
        flags = "--warn-on-spills", "--warn-on-local-memory-usage"
        return assemble(self.options.ptxas, ptx, architecture, *flags)

    def faults(self, ptx: str) -> list[str]:
        """What is wrong with one kernel."""
        try:
            # Without a real architecture, ptxas only checks its input.
            oldest = architectures(ptx)[0].replace("sm", "compute")
            assemble(self.options.oldest_ptxas, ptx, oldest)
            return [
                remarks
                for arch in architectures(ptx)
                if (remarks := self.assembled(ptx, arch).remarks)
            ]
        except Rejected as rejection:
            return [str(rejection)]

    def follow(self, architecture: str, launch: Launch, block: int, thread: int) -> Trace:
        sass = disassemble(self.options.nvdisasm, self.assembled(launch.ptx, architecture).cubin)
        try:
            return counts.follow(sass, architecture, launch, block, thread)
        except Unknown as error:
            error.add_note(f"in {launch.name} for {architecture}")
            raise

    def count(self, case: str, launches: list[Launch]) -> dict[str, budgets.Count]:
        """Each count's worse value on the case's architectures."""
        worst: dict[str, budgets.Count] = {}
        for architecture in ["sm_90a"] if case == "Hopper" else ["sm_80", "sm_90"]:
            follow = functools.partial(self.follow, architecture)
            for count in budgets.of_case(case, launches, follow):
                label = f"{case:<14} {count.kernel:<29} {count.what}"
                if label not in worst or count.is_worse_than(worst[label].value):
                    worst[label] = dataclasses.replace(count, value=round(count.value, 2))
        return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for tool in ("--ptxas", "--oldest-ptxas", "--nvdisasm"):
        parser.add_argument(tool, type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--quick", action="store_true", help="assemble only what is counted")
    parser.add_argument(
        "--record", action="store_true", help="write the counts and the digest down"
    )
    options = parser.parse_args()
    inputs, checker = Inputs(), Checker(options)

    default_run = {launch.ptx for launch in inputs.cases.pop("default run")}
    seconds = sum(checker.assembled(ptx, "sm_90").seconds for ptx in default_run)
    digest = inputs.digest()
    is_known = digest == FAULTLESS.read_text().strip() and not options.record
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        checked = [] if options.quick or is_known else inputs.kernels
        faults = [fault for own in pool.map(checker.faults, checked) for fault in own]
        cases = pool.map(checker.count, inputs.cases, inputs.cases.values())
        table = {label: count for case in cases for label, count in case.items()}
    values = {" ".join(label.split()): count.value for label, count in table.items()}
    if options.record:
        REACHED.write_text(json.dumps(values, indent=0) + "\n")
        if checked and not faults:
            FAULTLESS.write_text(digest + "\n")

    reached = json.loads(REACHED.read_text())
    print(f"{'The worse of sm_80 and sm_90':<70} {'count':>7} {'budget':>7}")
    for (label, count), key in zip(table.items(), values, strict=True):
        missed = count.budget is not None and count.is_worse_than(count.budget)
        budget = "" if count.budget is None else count.budget
        print(f"{label:<70} {count.value:7g} {budget:>7}{'  missed' * missed}")
        if COMPILER_OF_RECORD in inputs.kernels[0] and count.is_worse_than(reached[key]):
            faults.append(f"{key} was {reached[key]:g}, and is now {count.value:g}")
    label = f"ptxas's seconds for the {len(default_run)} kernels of a default run"
    print(f"{label:<70} {seconds:7.1f} {PTXAS_SECONDS_BUDGET:>7}")
    known = ", as they are those that were recorded" * is_known
    print(f"{len(checked)} kernels assembled{known}; {len(faults)} faults")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
