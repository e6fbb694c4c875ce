"""The one way to make a JAX primitive."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Primitive, no_effects
from jax.interpreters import ad, batching, mlir

from simjac._common import meshes

Rule = Callable[..., Any]


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """A user's stricter settings are for the user's code, and not for ours."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def define(
    name: str,
    evaluate: Rule | None,
    abstract: Rule,
    *,
    batch: Rule | None,
    jvp: Rule | None = None,
    transpose: Rule | None = None,
    lowered: dict[str | None, Rule] | None = None,
    multiple_results: bool = True,
    has_effects: bool = False,
    needs_x64: bool = False,
    takes_split_arrays: bool = False,
) -> Primitive:
    """A primitive with these rules, each in the form that JAX takes.

    `evaluate` is JAX code, and is also what is compiled, unless `lowered` gives other code for
    some platforms, with None for all the rest. Without `jvp` the results have zero tangents.
    Without `batch` the caller registers one of JAX's general rules. JAX lowers some of its
    primitives by tracing them again, which would drop the float64 in code that `needs_x64`.
    Unless it `takes_split_arrays`, `batch` gets whole ones on an explicit mesh.
    """
    primitive, ours = Primitive(name), standard_promotion()
    primitive.multiple_results = multiple_results

    @ours
    def typed(*avals: Any, **params: Any) -> tuple[Any, Any]:
        found = abstract(*avals, **params)
        results, effects = found if has_effects else (found, no_effects)
        return jax.tree.map(lambda result: meshes.with_mesh(result, avals), results), effects

    primitive.def_effectful_abstract_eval(typed)
    if evaluate:
        primitive.def_impl(ours(evaluate))
        ad.primitive_jvps[primitive] = ours(jvp or functools.partial(_frozen, primitive))
        for platform, code in {None: evaluate, **(lowered or {})}.items():
            lowering = mlir.lower_fun(ours(code), multiple_results)
            mlir.register_lowering(
                primitive, _with_x64(lowering) if needs_x64 else lowering, platform
            )
    if transpose:
        ad.primitive_transposes[primitive] = ours(transpose)
    if batch:
        rule = batch if takes_split_arrays else meshes.on_whole_batches(batch)
        batching.primitive_batchers[primitive] = ours(rule)
    return primitive


def _with_x64(rule: Rule) -> Rule:
    def lowering(*args: Any, **params: Any) -> Any:
        with jax.enable_x64(True):
            return rule(*args, **params)

    return lowering


def batch_first_rule(rule: Rule) -> Rule:
    """A batching rule, from one that gives only its results, with the batch first in each."""

    def batch(*args: Any, **params: Any) -> tuple[Any, list[int]]:
        results = rule(*args, **params)
        return results, [0] * len(results)

    return batch


def identity(name: str, abstract: Rule, transpose: Rule) -> Primitive:
    """A primitive that changes no number, but only what JAX or the engine knows of one."""
    primitive = Primitive(name)
    primitive.def_impl(lambda value, **params: value)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, lambda context, value, **params: [value])
    ad.deflinear2(primitive, transpose)
    batching.defvectorized(primitive)
    return primitive


def zero_tangent(x: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _frozen(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    results = primitive.bind(*primals, **params)
    if primitive.multiple_results:
        return results, list(map(zero_tangent, results))
    return results, zero_tangent(results)
