import shutil

import jax
import pytest
from cuda.emulator import Emulator, toolkit_file

from simjac._engine.backends.cuda import driver, ptx, selftest


@pytest.fixture(scope="session")
def _emulator(tmp_path_factory):
    if jax.default_backend() != "cpu":
        pytest.skip("the mock driver needs JAX_PLATFORMS=cpu")
    if not shutil.which("cc") or not toolkit_file("include/cuda.h"):
        pytest.skip("the mock driver needs a C compiler and NVIDIA's cuda.h")
    return Emulator(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def emulator(_emulator, monkeypatch):
    """Has the CPU stand for a GPU."""
    monkeypatch.setattr(selftest, "PLATFORM", "cpu")
    monkeypatch.setattr(driver, "LIBRARY", _emulator.path)
    monkeypatch.setattr(ptx, "compile_source", _emulator.recording(ptx.compile_source))
    _emulator.set()
    selftest.require("cpu")
    _emulator.calls()
    return _emulator


@pytest.fixture
def gpu(request):
    """A real GPU if there is one, which is None here, and otherwise the emulator."""
    if jax.default_backend() != "gpu":
        return request.getfixturevalue("emulator")
    return selftest.require("cuda")
