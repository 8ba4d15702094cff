import doctest
import re
from pathlib import Path

import pytest
import torch

import sparse_vd.torch as svd

ROOT = Path(__file__).parents[3]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["frameworks", "sparsity", "pytorch-uncertainty"])
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert examples(f"docs/{page}.md")
    for example in examples(f"docs/{page}.md"):
        exec(example, {})


def test_the_readmes_example_reaches_its_sparsity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches = [(torch.randn(8, 20), torch.randint(5, (8,))) for _ in range(10)]
    given = {
        "torch": torch,
        "model": torch.nn.Linear(20, 5),
        "batches": batches,
        "dataset": range(80),
    }
    [example] = examples("README.md")
    exec(example, given)
    assert svd.load_state(torch.nn.Linear(20, 5), "small.safetensors").weight.count_nonzero() == 10


def test_the_packages_example_runs():
    results = doctest.testmod(svd)
    assert results.attempted and not results.failed
