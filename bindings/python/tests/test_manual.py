import doctest
import re
from pathlib import Path

import sparse_vd.torch as svd


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/frameworks.md").read_text()
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    assert svd.load("model.safetensors")[0].in_features == 20


def test_the_packages_example_runs():
    results = doctest.testmod(svd)
    assert results.attempted and not results.failed
