import json
import os
import subprocess

import pytest
import torch

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[NO_GPU, pytest.mark.cuda])])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture
def command():
    """Runs the command line, which SPARSE_VD_PROGRAM names, and returns its JSON."""
    program = os.environ.get("SPARSE_VD_PROGRAM") or pytest.skip("SPARSE_VD_PROGRAM is not set")

    def run(*arguments):
        call = [program, *map(str, arguments), "--device", "cpu", "--json"]
        return json.loads(subprocess.run(call, check=True, stdout=subprocess.PIPE).stdout)

    return run


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on CUDA tensors")
