"""Times every command, with its peak memory, on generated data of one size and of ten times it."""

import argparse
import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# `{n}` is the data's scale, and `{w}` a width that makes the weights grow as much.
COMMANDS = [
    "--version",
    "train --data images{n} --epochs 1 --out mlp",
    "train --data images{n} --epochs 1 --model lenet-5 --out cnn",
    *(
        f"train --data images{{n}} --epochs 1 --method {method}"
        for method in ("dense", "binary-dropout", "variational-dropout", "mean-field")
    ),
    "eval mlp --data images{n}",
    "eval cnn --data images{n}",
    "predict mlp --data images{n} --out predictions",
    "predict cnn --data images{n} --samples 10 --out predictions",
    "prune mlp --out small --sweep --data images{n} --holdout 0.1",
    "eval small --data images{n}",
    "laplace mlp --data images{n} --out laplace --prior-precision 1",
    "eval laplace --data images{n}",
    "laplace cnn --data images{n} --size 300 --out laplace --prior-precision 1",
    "train --data long{n}.csv --epochs 1 --model mlp:16 --no-tune --out table",
    "predict table --data long{n}.csv --samples 0 --out predictions",
    "predict table --data long{n}.csv --json --out predictions",
    "hmc table --data long{n}.csv --warm-up 20 --samples 4 --leapfrog-steps 2 --out draws",
    "train --data wide{n}.csv --epochs 1 --model mlp:16 --no-tune",
    "train --epochs 1 --batch-size 2000 --model mlp:{w},{w} --out large{n}",
    "eval large{n}",
    "prune large{n} --out small{n} --sparsity 0.95 --onnx onnx",
    "eval small{n}",
]


def write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    for split, rows in ("train", count), ("t10k", count // 6):
        header = struct.pack(">4I", 0x803, rows, 28, 28)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(header + random.randbytes(784 * rows))
        labels = struct.pack(">2I", 0x801, rows) + bytes(row % 10 for row in range(rows))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(labels)


def write_table(path: Path, rows: int, columns: int) -> None:
    cells = [f"{random.gauss(0, 50):.4f}" for _ in range(10_000)]
    with path.open("w") as file:
        print(*(f"x{column}" for column in range(columns)), sep=",", file=file)
        for _ in range(rows):
            print(",".join(random.choices(cells, k=columns)), file=file)


def measure(command: list[str], folder: Path) -> str:
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()}")
    return f"{seconds:8.3f} s{usage.ru_maxrss / 1024:6.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="a release build of sparse-vd")
    parser.add_argument("--threads", default="1")
    parser.add_argument("--write", type=Path, help="only write the data, into this folder")
    options = parser.parse_args()
    if options.write:
        random.seed(0)
        for scale in 1, 10:
            write_images(options.write / f"images{scale}", 6000 * scale)
            write_table(options.write / f"long{scale}.csv", 100_000 * scale, 12)
            write_table(options.write / f"wide{scale}.csv", 200, 5000 * scale)
        return
    with tempfile.TemporaryDirectory() as name:
        # A child's peak memory starts at its parent's, so another process makes the data.
        subprocess.run([sys.executable, *sys.argv, "--write", name], check=True)
        for command in COMMANDS:
            flags = f"{options.program.resolve()} --threads {options.threads} --device cpu".split()
            results = [
                measure(flags + command.format(n=scale, w=width).split(), Path(name))
                for scale, width in ((1, 1500), (10, 4743))
            ]
            print(*results, command, sep="  ", flush=True)


if __name__ == "__main__":
    main()
