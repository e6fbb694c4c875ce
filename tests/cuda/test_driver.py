"""Loading, launching and errors, against the mock driver; and what is assumed of XLA and CUDA."""

import itertools
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda.assembler import lowered_for_cuda
from cuda.emulator import toolkit_file
from jax.experimental.serialize_executable import serialize
from platforms import FUSED

import simjac as sj
from simjac._engine.backends import cuda
from simjac._engine.backends.cuda import driver, handler, program, ptx, selftest, stores
from simjac._engine.backends.cuda.thread import Thread
from simjac._engine.backends.llvm import abi
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import Buffer

X = np.arange(50, dtype=np.float32)
OUT_OF_MEMORY, NO_DEVICE = 2, 100
_factors = itertools.count(2)


def scaling():
    """A function whose kernel no context has loaded, and its result."""
    build, factor = Builder(), next(_factors)
    source, result, lane = Buffer(50, X.dtype), Buffer(50, X.dtype), build.iota(50)
    value = build.apply("mul", build.load(source, lane), build.const(factor, X.dtype))
    call = cuda.compile_kernel(Kernel([result], [0.0], [Loop(50, [Store(result, lane, 0, value)])]))
    jitted = jax.jit(lambda x: call([x])[0])
    return lambda: np.asarray(jitted(X)), factor * X


def gradient():
    return jax.jit(sj.grad(lambda x: jnp.sum(jnp.sin(x[1:] * x[:-1])), backend="cuda"))


@pytest.fixture
def untested(monkeypatch):
    anew = cache(selftest.unavailable_reason.__wrapped__)
    monkeypatch.setattr(selftest, "unavailable_reason", anew)


def test_a_kernel_is_loaded_once_in_each_context_before_it_is_executed(emulator):
    call, expected = scaling()
    for device, is_reset, loads in [(0, 0, 1), (0, 0, 0), (1, 0, 1), (0, 0, 0), (0, 1, 1)]:
        emulator.set(device=device)
        if is_reset:
            emulator.reset_contexts()
        np.testing.assert_array_equal(call(), expected)
        calls = emulator.calls()
        assert calls.count("cuModuleLoadDataEx") == loads
        assert calls[calls.index("execute") + 1 :] == [
            "cuStreamGetCtx", "cuCtxPushCurrent_v2", "cuCtxGetId", "cuLaunchKernel",
            "cuCtxPopCurrent_v2",
        ]  # fmt: skip
        assert calls.count("cuLaunchKernel") == 1


def test_threads_may_compile_and_call_at_once(emulator):
    def check(_):
        call, expected = scaling()
        np.testing.assert_array_equal(call(), expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(4)))


def test_each_failure_of_the_driver_is_named_and_leaves_no_trace(emulator):
    call, expected = scaling()
    loading = [
        "cuCtxGetDevice",
        "cuDeviceGetAttribute",
        "cuModuleLoadDataEx",
        "cuModuleGetFunction",
    ]
    for name in [*loading, *sorted(set(driver.LAUNCHING) - {"cuCtxPopCurrent_v2"})]:
        emulator.set(failing=name, status=OUT_OF_MEMORY)
        text = f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY .*MEM_FRACTION.*backend='xla'"
        with pytest.raises(jax.errors.JaxRuntimeError, match=text):
            call()
        assert "unbalanced" not in emulator.calls()
    emulator.set()
    np.testing.assert_array_equal(call(), expected)


def test_an_unknown_error_comes_with_its_number_and_the_log(emulator):
    emulator.set(failing="cuModuleLoadDataEx", status=12345)
    with pytest.raises(jax.errors.JaxRuntimeError, match="error 12345 .*The compiler's log"):
        scaling()[0]()


def test_code_of_another_format_is_refused(emulator, monkeypatch):
    call, _ = scaling()
    monkeypatch.setattr(handler, "_FORMAT", 0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="another version of simjac"):
        call()


def test_an_old_card_is_refused(emulator, untested):
    emulator.reset_contexts()
    emulator.set(major=6)
    with pytest.raises(RuntimeError, match=r"Mock 0 has compute capability 6\.0.* 7\.0 or later"):
        gradient()(X)


def test_the_first_use_finds_a_wrong_kernel(emulator, untested, monkeypatch):
    monkeypatch.setattr(Thread, "wait_for_warp", lambda self: None)
    with pytest.raises(RuntimeError, match="failed its self-test"):
        gradient()(X)


def test_the_emulator_finds_a_store_outside_its_buffer(emulator, monkeypatch):
    unchecked = lambda self, buffer, position, value: self.address(buffer, position).store(value)
    monkeypatch.setattr(Thread, "write", unchecked)
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside its buffer, in thread 50"):
        scaling()[0]()


def test_with_no_gpu_the_error_says_what_is_missing(emulator, monkeypatch):
    monkeypatch.setattr(selftest, "PLATFORM", "cuda")
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU.*JAX sees no GPU"):
        gradient()(X)
    emulator.set(failing="cuInit", status=NO_DEVICE)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        gradient()(X)
    for library, text in [("libabsent.so", "driver was not found"), ("libm.so.6", "older than")]:
        monkeypatch.setattr(driver, "LIBRARY", library)
        with pytest.raises(RuntimeError, match=text):
            gradient()(X)


def test_lowering_needs_no_driver(untested):
    assert lowered_for_cuda(gradient(), X)
    assert sj.explain(jnp.sin, X, backend="cuda").backend == "cuda"


def by_default(monkeypatch, cards, failure=None):
    """The back end that a new function is planned for, and whether it has CUDA kernels."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "device_count", lambda: max(cards, 1))
    monkeypatch.setattr(cuda, "devices", lambda: [None] * cards)
    monkeypatch.setattr(cuda, "unavailable_reason", lambda: failure)
    step = next(_factors)
    f = lambda x: jnp.sum(jnp.sin(x[step:] * x[:-step]))
    has_kernels = bool(lowered_for_cuda(jax.jit(sj.grad(f)), X))
    return sj.explain(f, X, derivative="grad").backend, has_kernels


def test_they_are_the_default_on_one_card_that_passes_the_self_test(monkeypatch):
    assert by_default(monkeypatch, 1) == ("cuda", True)
    assert by_default(monkeypatch, 0) == by_default(monkeypatch, 2) == ("xla", False)
    with pytest.warns(UserWarning, match="slower XLA back end: too old"):
        assert by_default(monkeypatch, 1, "too old") == ("xla", False)


def test_by_default_a_kernel_that_cannot_be_compiled_is_left_to_xla(monkeypatch):
    monkeypatch.setattr(ptx, "MOST_PARAMETERS", 1)
    assert not by_default(monkeypatch, 1)[1]


@pytest.mark.skipif(FUSED != "cuda", reason="the mock driver serves one process")
def test_a_serialised_executable_runs_in_another_process(tmp_path):
    path = tmp_path / "slope.pickle"
    slope = jax.jit(sj.grad(lambda x: jnp.sum(jnp.sin(x)), backend="cuda"))
    path.write_bytes(pickle.dumps(serialize(slope.lower(X).compile())))
    script = f"""
import pickle, numpy as np, simjac
from jax.experimental.serialize_executable import deserialize_and_load
slope = deserialize_and_load(*pickle.load(open({str(path)!r}, "rb")))
x = np.arange(50, dtype=np.float32)
np.testing.assert_allclose(slope(x), np.cos(x), atol=1e-6)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_what_cannot_be_compiled_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="4,096 arrays"):
        ptx.compile_source("", 4096)
    with pytest.raises(ValueError, match="in pieces"):
        stores.check_size(2**31)
    monkeypatch.setattr(ptx, "toolkits", list)
    with pytest.raises(ValueError, match=r"libdevice.*jax\[cuda12\]"):
        ptx.compile_source(program.write_program(sine()).source, 2)


def sine():
    build, source, result = Builder(), Buffer(50, X.dtype), Buffer(50, X.dtype)
    value = build.apply("sin", build.load(source, build.iota(50)))
    return Kernel([result], [0.0], [Loop(50, [Store(result, build.iota(50), 0, value)])])


def test_xla_is_told_not_to_capture_the_handler_in_a_graph(emulator):
    assert emulator.library.mock_traits() == 0


def test_constants_are_those_of_the_headers():
    """tests/native checks XLA's layouts, and compiling mock.c checks the driver's functions."""
    assert f"XLA_FFI_ExecutionStage_EXECUTE = {abi.EXECUTE}," in abi.header().read_text()
    if (header := toolkit_file("include/cuda.h")) is None:
        pytest.skip("NVIDIA's cuda.h is not installed")
    text = header.read_text("latin-1")
    for name, value in driver.CONSTANTS.items():
        assert re.search(rf"\b{name} = {value},", text)
    for name in driver._REMEDIES:
        assert re.search(rf"\b{name} +=", text)
