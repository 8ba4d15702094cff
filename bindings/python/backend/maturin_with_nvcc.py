"""maturin's build back end, pointed at the nvcc that pip installs as a build requirement.

`NVCC` still chooses another compiler or, if empty, none.
"""

import os
from importlib.metadata import distributions

from maturin import *  # noqa: F403

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
for _nvcc in distributions(name="nvidia-cuda-nvcc"):
    os.environ["CUDA_HOME"] = str(_nvcc.locate_file("nvidia/cu13"))
