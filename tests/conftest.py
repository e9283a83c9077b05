import os
import tempfile

import pytest

from tests import gpus

pytest.register_assert_rewrite("tests.support")
gpus.hide()

_CACHE = tempfile.TemporaryDirectory(prefix="pipetrain-tests-")
os.environ.setdefault("PIPETRAIN_CACHE", _CACHE.name)


def pytest_addoption(parser):
    parser.addoption("--on-gpu", choices=["gloo", "nccl"], help="train each Job that names no device on a GPU")


def pytest_configure(config):
    if backend := config.getoption("--on-gpu"):
        if not gpus.count():
            raise pytest.UsageError("--on-gpu: torch sees no GPU")
        gpus.DEFAULTS[:] = ["launch.device=cuda", f"launch.backend={backend}"]
