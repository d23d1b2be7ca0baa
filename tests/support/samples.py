import os
from pathlib import Path

import pytest


def samples_folder():
    if "AMDLLM_SAMPLES" not in os.environ:
        pytest.skip("AMDLLM_SAMPLES does not name the folder of sample files")
    return Path(os.environ["AMDLLM_SAMPLES"]).resolve()
