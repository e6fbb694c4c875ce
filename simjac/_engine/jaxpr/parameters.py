"""The parameters of JAX's primitives, and the values of them, that the built-in rules understand.

Handlers, rewrites and NumPy folding see an equation only if `are_understood`. Any other value, and
any parameter that a later JAX adds, leaves the equation to JAX. Nodes carry no parameter but an
integer exponent, so the partials and the back ends have none to ignore.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

# Of a parameter's value, and its equation.
Test = Callable[[Any, Any], bool]


def _one_of(*understood: Any) -> Test:
    return lambda value, eqn: any(value is own for own in understood)


def _any(names: str) -> dict[str, Test]:
    """Those that the rule reads, or that cannot change a value, such as a sharding."""
    return dict.fromkeys(names.split(), lambda value, eqn: True)


def _keeps_type(dtype: Any, eqn: Any) -> bool:
    return dtype is None or all(var.aval.dtype == dtype for var in eqn.invars)


def _loses_nothing(dtype: Any, eqn: Any) -> bool:
    return dtype is None or all(np.can_cast(var.aval.dtype, dtype) for var in eqn.invars)


def _is_a_least_precision(precision: Any, eqn: Any) -> bool:
    """Full precision meets any of these, but not an algorithm, which says how to round."""
    each = precision if type(precision) is tuple else (precision,)
    return all(own is None or isinstance(own, lax.Precision) for own in each)


def _combines_by(name: str) -> Test:
    return lambda jaxpr, eqn: [e.primitive.name for e in getattr(jaxpr, "eqns", ())] == [name]


_UNSET = _one_of(None)
_MODES = lax.GatherScatterMode
_INDEXING = _any("dimension_numbers indices_are_sorted unique_indices out_sharding") | {
    "mode": _one_of(_MODES.CLIP, _MODES.FILL_OR_DROP, _MODES.PROMISE_IN_BOUNDS)
}
_SCATTER = _INDEXING | {"update_consts": lambda consts, eqn: not consts}
_PRODUCT = _any("dimension_numbers out_sharding") | {
    "precision": _is_a_least_precision,
    "preferred_element_type": _loses_nothing,
}
_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"

# A primitive that is not listed has no parameter that is understood.
_BY_GROUP: dict[str, dict[str, Test]] = {
    # Elementwise
    "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh": {
        "accuracy": _UNSET
    },
    "mul": {"out_dtype": _keeps_type},
    "integer_pow": _any("y"),
    "polynomial": _any("unroll"),
    "round": {"rounding_method": _one_of(*lax.RoundingMethod)},
    "convert_element_type": _any("new_dtype weak_type sharding"),
    "conj": _any("input_dtype"),
    "reduce_precision": _any("exponent_bits mantissa_bits"),
    "device_put": _any("devices srcs copy_semantics"),
    "name": _any("name"),
    # Movement
    "broadcast_in_dim": _any("shape broadcast_dimensions sharding"),
    "reshape": _any("new_sizes dimensions sharding"),
    "squeeze rev": _any("dimensions"),
    "transpose": _any("permutation"),
    "slice": _any("start_indices limit_indices strides"),
    "pad": _any("padding_config"),
    "concatenate": _any("dimension"),
    "stack unstack": _any("axis"),
    "split": _any("sizes axis"),
    "tile": _any("reps"),
    "iota": _any("dtype shape dimension sharding"),
    # Indexing. `x.at[i].apply(f)` is a scatter too, with f as its `update_jaxpr`.
    "gather": _INDEXING | _any("slice_sizes fill_value"),
    "dynamic_slice": _any("slice_sizes"),
    "scatter": _SCATTER | {"update_jaxpr": _UNSET},
    **{
        f"scatter-{op}": _SCATTER | {"update_jaxpr": _combines_by(op)}
        for op in ("add", "sub", "mul", "max", "min")
    },
    # Reductions and products
    "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or": (
        _any("axes out_sharding") | {"reduction_order": _UNSET}
    ),
    "cumsum cumprod cummax cummin cumlogsumexp": _any("axis reverse"),
    "reduce_window_sum reduce_window_max reduce_window_min": _any(_WINDOW),
    "reduce_window": _any(f"{_WINDOW} jaxpr") | {"consts": lambda consts, eqn: not consts},
    "select_and_gather_add select_and_scatter_add": _any(f"{_WINDOW} select_prim"),
    "dot_general": _PRODUCT | {"reduction_order": _UNSET},
    "conv_general_dilated": _PRODUCT
    | _any("window_strides padding lhs_dilation rhs_dilation")
    | _any("feature_group_count batch_group_count"),
    # Control flow
    "cond": _any("branches") | {"branches_platforms": _UNSET},
    "scan": _any("jaxpr length reverse unroll num_consts num_carry ft_in ft_out"),
    "while": _any("cond_jaxpr body_jaxpr cond_nconsts body_nconsts"),
    # Linear algebra
    "custom_linear_solve": _any("const_lengths jaxprs"),
    "triangular_solve": _any("left_side lower transpose_a conjugate_a unit_diagonal"),
}
_DECLARED = {name: tests for names, tests in _BY_GROUP.items() for name in names.split()}


def are_understood(eqn: Any) -> bool:
    tests = _DECLARED.get(eqn.primitive.name, {})
    return all(key in tests and tests[key](value, eqn) for key, value in eqn.params.items())


def has_new_names(eqn: Any) -> bool:
    """Whether a listed primitive has gained a parameter, and so may act along other axes."""
    return not eqn.params.keys() <= _DECLARED.get(eqn.primitive.name, eqn.params).keys()
