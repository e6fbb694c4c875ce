import gc
import os
import pickle
import platform
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize
from native.harness import apply, run

import simjac as sj
from simjac._engine.backends.cpu import compile_kernel, dispatch, unavailable_reason
from simjac._engine.backends.llvm import abi, host
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer


def permutation(seed, lanes=50):
    build, order = Builder(), np.random.default_rng(seed).permutation(lanes).astype(INDEX)
    source, result = Buffer(lanes, np.dtype(np.float32)), Buffer(lanes, np.dtype(np.float32))
    lane = build.table(np.arange(lanes, dtype=INDEX))
    store = Store(result, lane, 0, build.load(source, build.table(order)))
    return Kernel([result], [0.0], [Loop(lanes, [store])]), source, order


def test_kernels_that_differ_in_their_tables_share_code():
    x, counts = np.arange(50, dtype=np.float32), set()
    kernels = list(map(permutation, range(5)))
    gc.collect()
    for seed in range(5):
        kernel, source, order = kernels[seed]
        np.testing.assert_array_equal(run(kernel, {source: x})[0], order)
        counts.add(len(dispatch._loaded))
    assert len(counts) == 1


def test_a_compiled_kernel_can_be_freed():
    kernel = permutation(0)[0]
    assert compile_kernel(kernel) is compile_kernel(kernel)
    reference = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert reference() is None


def test_inputs_of_another_size_are_refused():
    kernel, source, _ = permutation(0)
    with pytest.raises(TypeError, match="was given"):
        run(kernel, {source: np.zeros(49, np.float32)})


def test_without_x64():
    x = np.linspace(0.1, 3, 41, dtype=np.float32)
    with jax.enable_x64(False):
        np.testing.assert_allclose(apply("pow", x, x), x**x, rtol=1e-6)


def test_a_long_sum_in_single_precision():
    lanes, build, dtype = 3_000_001, Builder(), np.dtype(np.float32)
    source, total = Buffer(lanes, dtype), Buffer(1, dtype)
    value = build.load(source, build.table(np.arange(lanes, dtype=INDEX)))
    kernel = Kernel([total], [0.0], [Loop(lanes, [Store(total, build.const(0, INDEX), 0, value)])])
    found = run(kernel, {source: np.full(lanes, 0.1, dtype)})[0]
    np.testing.assert_allclose(found, 0.1 * lanes, rtol=1e-6)


@pytest.mark.parametrize("fill", [0.0, -0.0])
def test_a_kernel_with_no_loop_fills(fill):
    found = run(Kernel([Buffer(9, np.dtype(np.float64))], [fill], []), {})[0]
    assert found.tobytes() == np.full(9, fill).tobytes()


def test_available_while_tracing():
    reasons = []
    jax.jit(lambda x: reasons.append(unavailable_reason.__wrapped__()))(1.0)
    assert reasons == [None]


def test_unavailable_with_an_unknown_header(monkeypatch):
    monkeypatch.setattr(abi, "MAJOR", 7)
    assert "version" in unavailable_reason.__wrapped__()


def test_unavailable_without_llvmlite(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    host._target.cache_clear()
    assert "llvmlite" in unavailable_reason.__wrapped__()


def test_an_unknown_processor_is_named(monkeypatch):
    monkeypatch.setenv("SIMJAC_CPU", "avx3")
    assert "'avx3'; set it to" in unavailable_reason.__wrapped__()


def in_a_new_process(script, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    preamble = "import jax, numpy as np, simjac as sj\nfrom jax import numpy as jnp\n"
    subprocess.run([sys.executable, "-c", preamble + script], env=environment, check=True)


@pytest.mark.parametrize(
    ("environment", "is_wanted"),
    [
        ({}, False),
        ({"SIMJAC_MALLOC": "reuse"}, True),
        ({"SIMJAC_MALLOC": "reuse", "MALLOC_TOP_PAD_": "4096"}, False),
    ],
)
def test_the_memory_of_a_large_result_is_kept_on_request(environment, is_wanted):
    """It also pins that XLA takes results from `malloc`, in the arena of the calling thread."""
    library, version = platform.libc_ver()
    can_keep = library == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 35)
    in_a_new_process(
        f"""
import resource, time
from native.test_call import Buffer, Kernel, compile_kernel
call = jax.jit(compile_kernel(Kernel([Buffer(2**25, np.dtype(np.float32))], [0.0], [])))
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
for _ in range(2):
    result = jax.block_until_ready(call([]))
    time.sleep(0.3)  # for XLA's thread to let go of it
    before = resident()
    del result
assert (before - resident() < 2**26) == {is_wanted and can_keep}
""",
        **environment,
    )


def test_an_unknown_allocator_setting_is_named(monkeypatch):
    monkeypatch.setenv("SIMJAC_MALLOC", "off")
    with pytest.raises(ValueError, match="'off'; set it to"):
        compile_kernel(permutation(0)[0])


def test_on_several_devices():
    in_a_new_process(
        """
from jax.sharding import Mesh, PartitionSpec as P
slope = sj.grad(lambda x: jnp.sum(jnp.sin(x)), backend="native")
sharded = jax.shard_map(slope, mesh=Mesh(jax.devices(), "i"), in_specs=P("i"), out_specs=P("i"))
x = np.linspace(0, 9, 1_200_000, dtype=np.float32)
np.testing.assert_allclose(jax.jit(sharded)(x), np.cos(x), atol=1e-6)
""",
        JAX_NUM_CPU_DEVICES="3",
    )


def test_with_the_compilation_cache(tmp_path):
    script = """
x = np.linspace(0, 9, 100, dtype=np.float32)
slope = jax.jit(sj.grad(lambda x: jnp.sum(jnp.sin(x)), backend="native"))
np.testing.assert_allclose(slope(x), np.cos(x), atol=1e-6)
"""
    entries = []
    for _ in range(2):
        in_a_new_process(
            script,
            JAX_COMPILATION_CACHE_DIR=str(tmp_path),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        entries.append(sorted(tmp_path.iterdir()))
    assert entries[0] == entries[1] != []


def test_code_is_unloaded_with_its_kernel_and_comes_back_for_an_executable():
    kernel, _, order = permutation(0, lanes=77)
    x, before = [np.arange(77, dtype=np.float32)], set(dispatch._loaded)
    call = compile_kernel(kernel)
    (key,) = set(dispatch._loaded) - before
    held = weakref.ref(call)
    executable = jax.jit(lambda x: held()(x)).lower(x).compile()
    del kernel, call
    gc.collect()
    assert key not in dispatch._loaded
    np.testing.assert_array_equal(executable(x)[0], order)


def test_a_serialised_executable_runs_in_another_process(tmp_path):
    x, path = np.linspace(0, 1, 40, dtype=np.float32), tmp_path / "executable"
    slope = jax.jit(sj.grad(lambda x: jax.numpy.sin(x).sum(), backend="native"))
    path.write_bytes(pickle.dumps(serialize(slope.lower(x).compile())))
    in_a_new_process(
        f"""
import pickle, pytest
from jax.experimental.serialize_executable import deserialize_and_load
from simjac._engine.backends.cpu import dispatch
slope = deserialize_and_load(*pickle.load(open({str(path)!r}, "rb")))
x = np.linspace(0, 1, 40, dtype=np.float32)
with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="another processor"):
    patch.setattr(dispatch, "identity", lambda: "elsewhere")
    slope(x).block_until_ready()
np.testing.assert_allclose(slope(x), np.cos(x), rtol=1e-6)
"""
    )


@pytest.mark.parametrize("lanes", [50, 90_000])
def test_rows_with_gaps_too_short_to_fill_one_by_one(lanes):
    build, dtype = Builder(), np.dtype(float)
    source, result = Buffer(lanes, dtype), Buffer(3 * lanes, dtype)
    index = build.table(np.arange(lanes, dtype=INDEX) * 3)
    store = Store(result, index, 1, build.load(source, build.iota(lanes)))
    x = np.arange(1.0, lanes + 1)
    (found,) = run(Kernel([result], [0.0], [Loop(lanes, [store])]), {source: x})
    np.testing.assert_array_equal(found, np.outer(x, [0, 1, 0]).ravel())
