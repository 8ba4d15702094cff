"""Times our training step against tuned PyTorch, interleaved, after checking that they agree."""

import argparse
import ctypes
import importlib.util
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch_model import noise_shapes
from torch_steps import (
    COMPILED,
    COMPILED_LAST,
    EAGER,
    EAGER_LAST,
    ONEDNN,
    WHOLE,
    WHOLE_LAST,
    WHOLE_ONEDNN,
    Problem,
    Stepper,
    Variant,
)

LENET = (784, 300, 100, 10)
PYTHON = "ours from Python"
ROUND_SECONDS = 0.15
ADAM = {"type": "adam", "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
# Norm-wise, on the change that two Adam steps make. Adam divides by each gradient's size, so a
# rounding error in one near zero moves its weight by a whole step.
TOLERANCES = {"f32": 5e-3, "tf32": 0.1, "bf16": 0.25}


@dataclass(frozen=True)
class Case:
    name: str
    widths: tuple[int, ...]
    batch: int
    estimator: str = "lrt"
    # An input's channels, height and width. With them, the network is LeNet-5.
    image: tuple[int, ...] = ()

    def network(self) -> dict[str, Any]:
        hidden = "lenet-5" if self.image else "mlp:" + ",".join(map(str, self.widths[1:-1]))
        sizes = {"input": self.image or (self.widths[0], 1, 1), "outputs": self.widths[-1]}
        return {"hidden": hidden, "batch": self.batch, "estimator": self.estimator} | sizes


def layer(inputs: int, outputs: int, batch: int) -> Case:
    return Case(f"{inputs}x{outputs}@{batch}", (inputs, outputs), batch)


SUITE = [
    Case("lenet", LENET, 100),
    Case("lenet-5", (784, 10), 100, image=(1, 28, 28)),
    layer(1024, 1024, 256),
    layer(1024, 1024, 8),
]
CPU_SUITE = [*SUITE, layer(1024, 1024, 2048), Case("lenet-per-example", LENET, 100, "per-example")]
GPU_SUITE = [*SUITE, layer(4096, 4096, 256), layer(4096, 4096, 4096), layer(768, 3072, 8192)]


class Ours:
    """The Rust worker, which sleeps while PyTorch runs."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.disagreements: list[str] = []
        self.process = subprocess.Popen(
            [options.worker], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, **request: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit("the worker failed"))

    def setup(self, case: Case) -> Any:
        options = self.options
        device = {
            "gpu": options.device == "cuda",
            "hopper": options.hopper,
            "threads": options.threads,
        }
        return self.ask(setup={**case.network(), **device, "precision": options.precision})

    def record(self, case: Case, **settings: Any) -> dict[str, Tensor]:
        self.setup(case)
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "record"))
            self.ask(record={"rule": ADAM, "path": path, **settings})
            return dict(load_file(path, device=self.options.device))


def numbered(record: dict[str, Tensor], prefix: str) -> list[Tensor]:
    return [record[f"{prefix}.{i}"] for i in range(len(record)) if f"{prefix}.{i}" in record]


def problem_of(
    case: Case, record: dict[str, Tensor], precision: str, rates: dict[str, float]
) -> Problem:
    x = record["x"].unflatten(1, case.image) if case.image else record["x"]
    return Problem(
        numbered(record, "before"),
        x.to(torch.bfloat16 if precision == "bf16" else torch.float32),
        record["targets"] if "dx" in record else record["targets"].long().flatten(),
        case.estimator == "per-example",
        rates["learning_rate"],
        rates["kl_weight"],
    )


def disagreement(stepper: Stepper, record: dict[str, Tensor], steps: int) -> float:
    """Replays our steps, on our noise, and returns the largest relative difference."""
    problem = stepper.problem
    shapes = noise_shapes(problem.parameters, problem.x, problem.per_example)
    for step in range(steps):
        # A convolution's noise has a row for each position.
        noise = [
            xi.view(shape[0], *shape[2:], shape[1]).movedim(3, 1) if len(shape) == 4 else xi
            for xi, shape in zip(numbered(record, f"noise.{step}"), shapes, strict=True)
        ]
        dx = stepper.step(noise)
    triples = zip(
        stepper.parameters, numbered(record, "after"), numbered(record, "before"), strict=True
    )
    pairs = [(theirs.detach() - start, ours - start) for theirs, ours, start in triples]
    # A bias is too short to judge alone, so it joins its layer's means.
    pairs = pairs[1::3] + [
        (torch.cat([means[0].flatten(), bias[0]]), torch.cat([means[1].flatten(), bias[1]]))
        for means, bias in zip(pairs[::3], pairs[2::3], strict=True)
    ]
    pairs += [] if dx is None else [(dx.float(), record["dx"])]
    return float(
        torch.stack([(theirs - ours).norm() / ours.norm() for theirs, ours in pairs]).max()
    )


def timer(step: Callable[[], object], gpu: bool) -> Callable[[int], float]:
    def seconds_per_step(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step()
        if gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    return seconds_per_step


def variants_of(case: Case, gpu: bool) -> list[Variant]:
    if case.image:
        last = [EAGER_LAST, COMPILED_LAST]
        return [EAGER, COMPILED, *last] if gpu else [EAGER, COMPILED, WHOLE, *last, WHOLE_LAST]
    if gpu:
        return [EAGER, COMPILED, WHOLE]
    if case.estimator != "lrt":
        return [EAGER, COMPILED]
    return [EAGER, COMPILED, WHOLE, ONEDNN, WHOLE_ONEDNN]


def measure(case: Case, ours: Ours) -> dict[str, Any]:
    options, steps = ours.options, 2
    gpu = options.device == "cuda"
    check_rates = {"learning_rate": 1e-3, "kl_weight": 1e-3}
    record = ours.record(case, steps=steps, **check_rates)
    setup = ours.setup(case)
    timers: dict[str, Callable[[int], float]] = {"ours": lambda steps: float(ours.ask(time=steps))}
    if options.threads > 1:
        alone = Ours(argparse.Namespace(**vars(options) | {"threads": 1}))
        alone.setup(case)
        timers["ours on one thread"] = lambda steps: float(alone.ask(time=steps))
    if importlib.util.find_spec("sparse_vd"):
        import binding

        for name, kl_in_loss in (PYTHON, False), ("the same, KL in the loss", True):
            problem = problem_of(case, record, options.precision, setup)
            timers[name] = timer(binding.stepper(problem, kl_in_loss), gpu)
    differences = {}
    torch.compiler.reset()
    for variant in variants_of(case, gpu):
        # Compiling twice would outlast a short loan of a GPU; the eager check covers the maths.
        if not (gpu and variant.compiled):
            checked = Stepper(problem_of(case, record, options.precision, check_rates), variant)
            differences[variant.name] = difference = disagreement(checked, record, steps)
            if not difference < TOLERANCES[options.precision]:
                ours.disagreements.append(f"{case.name} ({variant.name}) by {difference:.1e}")
                print(f"WARNING: PyTorch differs on {ours.disagreements[-1]}", flush=True)
        stepper = Stepper(problem_of(case, record, options.precision, setup), variant)
        timers[variant.name] = timer(stepper.runner(), gpu)

    return {"case": case.name, "device": setup["device"], "differences": differences} | interleave(
        timers, options.rounds
    )


def interleave(timers: dict[str, Callable[[int], float]], count: int) -> dict[str, Any]:
    """Median times, and median ratios to ours within a round."""
    # The first call compiles, and the second says how many steps fill a round.
    steps = {name: math.ceil(ROUND_SECONDS / min(run(2), run(2))) for name, run in timers.items()}
    rounds = [{name: run(steps[name]) for name, run in timers.items()} for _ in range(count)]
    return {
        "step_ms": {name: 1e3 * statistics.median(row[name] for row in rounds) for name in timers},
        "ratio": {
            name: statistics.median(row[name] / row["ours"] for row in rounds) for name in timers
        },
        "ratio_to_python": {
            name: statistics.median(row[name] / row[PYTHON] for row in rounds)
            for name in timers
            if PYTHON in timers
        },
    }


def measure_forward(size: int, ours: Ours) -> dict[str, Any]:
    """Our fused forward pass, with its noise, against two plain products by the vendor's BLAS."""
    options = ours.options
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    x, w, s = torch.randn(3, size, size, dtype=dtype, device=options.device)
    ours.setup(layer(size, size, size))
    timers: dict[str, Callable[[int], float]] = {
        "ours": lambda passes: float(ours.ask(forward=passes)),
        "two plain products": timer(lambda: (x @ w.T, x @ s.T), options.device == "cuda"),
    }
    return {"case": f"forward at {size} cubed"} | interleave(timers, options.rounds)


def print_times(result: dict[str, Any]) -> None:
    for name, milliseconds in result["step_ms"].items():
        line = f"  {name:<28}{milliseconds:10.4f} ms{result['ratio'][name]:8.2f}x"
        python = result["ratio_to_python"].get(name)
        print(line + (f"{python:8.2f}x Python's" if python else ""), flush=True)


def keep_freed_memory() -> None:
    """Stops glibc from unmapping PyTorch's temporaries, only to fault them in at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def set_up(device: str, threads: int = 1) -> None:
    """Gives PyTorch its threads and its allocator. Call it before starting the worker."""
    torch.set_num_threads(threads)
    keep_freed_memory()
    if device == "cpu" and sys.platform == "linux":
        # Cores differ in what their neighbours leave them, so both sides get the same ones.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def parse_case(text: str) -> Case:
    for case in CPU_SUITE:
        if case.name == text:
            return case
    widths, batch = text.split("@")
    return Case(text, tuple(map(int, widths.split("x"))), int(batch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", type=parse_case, help="lenet, lenet-5, or WIDTHxWIDTH...@BATCH"
    )
    parser.add_argument("--worker", required=True, help="the peer-worker program")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=list(TOLERANCES), help="default: bf16 on a GPU")
    parser.add_argument("--hopper", action="store_true", help="allow the Hopper kernels")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    gpu = options.device == "cuda"
    options.precision = options.precision or ("bf16" if gpu else "f32")
    set_up(options.device, options.threads)
    torch.set_float32_matmul_precision("high" if options.precision == "tf32" else "highest")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = options.precision == "tf32"
    torch._dynamo.config.recompile_limit = 64

    ours = Ours(options)
    results: list[dict[str, Any]] = []

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps(results, indent=2) + "\n")

    for case in options.cases or (GPU_SUITE if gpu else CPU_SUITE):
        results.append(result := measure(case, ours))
        setting = f"{result['device']}, {options.precision}, PyTorch {torch.__version__}"
        print(f"{case.name}: {setting}; agreement within {max(result['differences'].values()):.0e}")
        print_times(result)
        save()
    for name in EAGER.name, COMPILED.name, WHOLE.name:
        if all(name in result["ratio"] for result in results):
            mean = statistics.geometric_mean(result["ratio"][name] for result in results)
            print(f"geometric mean against {name}: {mean:.2f}x")
    if not options.cases:
        results.append(result := measure_forward(4096 if gpu else 1024, ours))
        print(result["case"])
        print_times(result)
        save()
    if ours.disagreements:
        sys.exit("These times compare different results: " + "; ".join(ours.disagreements))


if __name__ == "__main__":
    main()
