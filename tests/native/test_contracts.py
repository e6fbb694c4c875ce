"""What the native back end assumes of XLA's C API."""

import ctypes
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from simjac._engine.backends.cpu import compile_kernel
from simjac._engine.backends.llvm import abi
from simjac._engine.ir.builder import Builder
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import INDEX, Buffer

TEXT = re.sub(r"//.*", "", abi.header().read_text())
NUMBERS = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "int": ctypes.c_int}


def c_type(name):
    """A ctypes model of a type in the header."""
    if name in NUMBERS:
        return NUMBERS[name]
    if re.search(rf"typedef (enum \{{[^}}]*\}}|uint32_t) {name};", TEXT):
        return ctypes.c_int32
    body, fields = re.search(rf"struct {name} \{{([^}}]*)\}}", TEXT)[1], []
    for line in filter(None, map(str.strip, body.split(";"))):
        *kind, field = re.findall(r"\w+", line)
        is_pointer = "*" in line or "STRUCT_FIELD" in line
        fields.append((field, ctypes.c_void_p if is_pointer else c_type(kind[-1])))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize("struct", abi.FIELDS)
def test_offsets(struct):
    for path, expected in abi.FIELDS[struct].items():
        model, offset = c_type(f"XLA_FFI_{struct}"), 0
        for name in path.split("."):
            offset += getattr(model, name).offset
            model = dict(model._fields_)[name]
        assert offset == expected, path


@pytest.mark.parametrize("struct", abi.SIZES)
def test_structs_that_we_make_are_whole(struct):
    model = c_type(f"XLA_FFI_{struct}")
    assert ctypes.sizeof(model) == abi.SIZES[struct]
    assert set(dict(model._fields_)) == set(abi.FIELDS[struct])


def test_the_metadata_extension():
    assert f"XLA_FFI_Extension_Metadata = {abi.METADATA_EXTENSION}," in TEXT


def test_an_unknown_version_is_refused():
    abi.check_version(TEXT)
    with pytest.raises(RuntimeError, match=r"version 1\."):
        abi.check_version(TEXT.replace("API_MAJOR 0", "API_MAJOR 1"))
    with pytest.raises(RuntimeError, match="version"):
        abi.check_version("")


def test_xla_completes_a_base_in_place_and_spares_the_caller():
    build, dtype = Builder(), np.dtype(np.float32)
    base, result = Buffer(2**20, dtype), Buffer(2**20, dtype)
    store = Store(result, build.table(np.arange(2, dtype=INDEX)), 0, build.const(5, dtype))
    call = compile_kernel(Kernel([result], [0.0], [Loop(2, [store])], {result: base}))
    ramp = lambda x: x * (jnp.arange(2**20) > 1)
    compiled = jax.jit(lambda x: call([ramp(x)])).lower(np.float32(1)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20

    given = ramp(np.float32(1))
    np.testing.assert_array_equal(jax.jit(call)([given])[0][:4], [5, 5, 1, 1])
    np.testing.assert_array_equal(given[:4], [0, 0, 1, 1])
