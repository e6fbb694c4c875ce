"""The arrays that compiled code takes and gives, and the FFI call that passes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from simjac._engine.ir.kernel import Kernel, Recurrence


class Signature(NamedTuple):
    inputs: list[tuple[tuple[int], Any]]
    outputs: list[jax.ShapeDtypeStruct]
    scratch: list[jax.ShapeDtypeStruct]
    aliases: dict[int, int]

    @classmethod
    def of(cls, kernel: Kernel | Recurrence, scratch: list[jax.ShapeDtypeStruct]) -> "Signature":
        first_base = len(kernel.inputs) - len(kernel.bases)
        return cls(
            [((buffer.size,), buffer.dtype) for buffer in kernel.inputs],
            [jax.ShapeDtypeStruct((buffer.size,), buffer.dtype) for buffer in kernel.outputs],
            scratch,
            dict(enumerate(map(kernel.outputs.index, kernel.bases), first_base)),
        )

    def call(
        self, target: str, inputs: Sequence[jax.Array], *constants: Any, **attributes: Any
    ) -> list[jax.Array]:
        # The machine code trusts these sizes.
        found, results = (
            [(array.shape, array.dtype) for array in inputs],
            self.outputs + self.scratch,
        )
        if found != self.inputs:
            raise TypeError(f"a kernel for arrays {self.inputs} was given {found}")
        if any(jax.dtypes.canonicalize_dtype(each.dtype) != each.dtype for each in results):
            raise TypeError("a kernel with 64-bit results needs jax_enable_x64")
        handler = jax.ffi.ffi_call(
            target, results, input_output_aliases=self.aliases, vmap_method="sequential"
        )
        return list(handler(*inputs, *constants, **attributes)[: len(self.outputs)])
