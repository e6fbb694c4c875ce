"""`eigsh`: its arguments, and the path from the host's pairs to their series."""

import operator
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental.sparse import JAXSparse

from simjac._common.operands import over_batch
from simjac._common.refusal import check_mode
from simjac._engine.extend import defoperator, devices
from simjac.linalg._clusters import same_cluster, tolerances
from simjac.linalg._decompose import Spectrum, settle_basis
from simjac.linalg._eigsh.matrices import take_apart
from simjac.linalg._eigsh.primitives import Request, pairs_p
from simjac.linalg._eigsh.series import series
from simjac.linalg._matrices import adjoint, matmul
from simjac.linalg._primitives import define_on_batches
from simjac.linalg._series import expand
from simjac.linalg._signs import fix_signs, generic_matrix
from simjac.sparse._entries import as_sparse, with_buffers
from simjac.sparse._operator import Operator

# In the vectors and ARPACK's basis: 16 GiB of doubles.
_MOST_ENTRIES = 2**31

_WITH_SIGMA = {
    "SM": "the eigenvalues farthest from sigma: for sigma=0, the largest",
    "SA": "the eigenvalues just below sigma, and the largest of all if there are too few of those",
}


def _as_matrix(name: str, x: Any) -> Any:
    if isinstance(x, JAXSparse) or scipy.sparse.issparse(x):
        x = as_sparse(x)
    elif not isinstance(x, Operator):
        if hasattr(x, "matvec") or callable(x) or x is None:
            raise TypeError(
                f"{name} must be a dense or sparse matrix, or an sj.sparse.Operator(matvec, "
                f"params, shape), but found {type(x).__name__}."
            )
        x = jnp.asarray(x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"{name} must be square, but has the shape {x.shape}.")
    return x


def _static(name: str, value: Any, convert: Any, kind: str) -> Any:
    try:
        return convert(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a static {kind}, but found {value!r}. Under jit, close over it or "
            "list it in static_argnames."
        ) from None


def _request(n: int, k: Any, sigma: Any, which: Any, tol: Any, maxiter: Any, v0: Any) -> Request:
    k, tol = _static("k", k, operator.index, "integer"), _static("tol", tol, float, "number")
    if not 1 <= k <= n:
        raise ValueError(f"k={k} is out of range: a matrix of size {n} needs 1 <= k <= {n}.")
    if 4 * k * n > _MOST_ENTRIES:
        raise ValueError(
            f"k={k} is out of range: {k} vectors of length {n} and their work space pass the limit "
            "of 2**31 entries. Ask for slices of the spectrum, each with its own sigma."
        )
    if not isinstance(which, str) or which not in ("LM", "SM", "LA", "SA", "BE"):
        raise ValueError(f"which must be 'LM', 'SM', 'LA', 'SA' or 'BE', but found {which!r}.")
    if not tol >= 0:
        raise ValueError(f"tol must be 0, for machine precision, or positive, but found {tol}.")
    if maxiter is not None and (maxiter := _static("maxiter", maxiter, int, "integer")) < 1:
        raise ValueError(f"maxiter must be None or positive, but found {maxiter}.")
    if v0 is not None and np.shape(v0) != (n,):
        raise ValueError(f"v0 must have the shape ({n},), but has the shape {np.shape(v0)}.")
    if sigma is not None and (np.ndim(sigma) or np.iscomplexobj(sigma)):
        raise ValueError(f"sigma must be one real number, but found {sigma!r}.")
    if sigma is not None and which in _WITH_SIGMA:
        warnings.warn(
            f"With sigma, which={which!r} refers to 1 / (w - sigma), as in SciPy, and so selects "
            f"{_WITH_SIGMA[which]}. For those nearest to sigma use which='LM'; for the lowest, "
            "which='SA' and no sigma.",
            stacklevel=3,
        )
    is_traced = isinstance(sigma, jax.core.Tracer)
    traced = ("sigma",) * is_traced + ("v0",) * (v0 is not None)
    shift = None if sigma is None or is_traced else _static("sigma", sigma, float, "number")
    return Request(k, shift, which, tol, maxiter, traced)


@jax.jit
def _in_convention(w: Array, v: Array, dual: Array, scale: Array, cut: Array) -> tuple[Array, ...]:
    """Gives the vectors the signs, and the bases of clusters, that `eigh` would."""
    target = matmul(adjoint(dual), generic_matrix(len(v), len(w), v.dtype))
    w, rotation, _ = settle_basis(Spectrum(w, jnp.eye(len(w), dtype=v.dtype), scale), None, target)
    cluster = same_cluster(w, scale, tolerances(len(w), w.dtype).cluster)
    return w, fix_signs(matmul(v, rotation)), jnp.any(cluster & cut, axis=1)


# A primitive, since JAX cannot map a branch or a QR over an axis of an explicit mesh.
_convention_p = define_on_batches(
    "eigsh_convention",
    lambda w, *others: over_batch(_in_convention, w.ndim - 1)(w, *others),
    lambda w, v, dual, scale, cut: [w, v, cut],
)
defoperator(_convention_p, lambda: None)


def _one_problem(
    request: Request, mode: str, dtype: Any, others: list[Array], *matrices: Any
) -> tuple[Array, Array]:
    forms, groups = zip(*(take_apart(matrix, dtype) for matrix in matrices))
    arrays = [x for group in groups for x in group]
    frozen = jax.lax.stop_gradient([*arrays, *others])
    w, v, dual, scale, cut, shifts = pairs_p.bind(*frozen, forms=forms, request=request, axes=())
    w, v, cut = _convention_p.bind(w, v, dual, scale, cut)
    results = [(x.shape, x.dtype) for x in (w, v)]
    # v goes first because `expand` reads the batch axes, of which there are none, from it.
    w, v = expand(
        "eigsh", partial(series, forms, mode), [v, *arrays], [w, scale, cut, shifts], results
    )
    return w, v


def _over_batch(solve: Any, matrices: list[Any]) -> tuple[Array, Array]:
    """Maps over the first of the batch axes, which broadcast, until none is left."""
    ndim = max(x.ndim for x in matrices)
    if ndim == 2:
        return solve(*matrices)
    size = max(x.shape[0] for x in matrices if x.ndim == ndim)

    def buffers(x: Any) -> list[Array]:
        return [jnp.broadcast_to(b, (size, *b.shape[1:])) for b in jax.tree.leaves(x)]

    def member(x: Any, parts: list[Array] | None) -> Any:
        if parts is None:
            return x
        return parts[0] if isinstance(x, Array) else with_buffers(x, *parts, shape=x.shape[1:])

    mapped = [buffers(x) if x.ndim == ndim else None for x in matrices]
    return jax.vmap(lambda parts: _over_batch(solve, list(map(member, matrices, parts))))(mapped)


@devices.per_device
def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Any = None,
    which: str = "LM",
    *,
    tol: float = 0,
    maxiter: int | None = None,
    v0: Any = None,
    degenerate: str = "nan",
) -> tuple[Array, Array]:
    """k eigenpairs of A v = w M v, by SciPy's ARPACK: checked for missing ones, and differentiable.

    Args:
        A: real symmetric or complex Hermitian: a BCOO, a BCSR, a SciPy sparse matrix, a dense
            array, or an `sj.sparse.Operator`. Duplicates are summed, and padding is ignored.
        k: how many pairs, from 1 to the size of A.
        M: Hermitian positive definite, of any of the same kinds; the identity by default. With a
            sigma it may be semi-definite, and only the finite eigenvalues count.
        sigma: a shift, which may be traced. `which` then refers to 1 / (w - sigma), so that "LM"
            selects the eigenvalues nearest to it.
        which: "LM" or "SM" for the largest or smallest magnitudes, "LA" or "SA" for the highest or
            lowest, "BE" for half from each end. The lowest need no sigma, even if A is singular.
        tol: ARPACK's relative accuracy; 0 is machine precision. At most 1e-10 is used.
        maxiter: the most restarts in any one run of ARPACK.
        v0: the vector to start from; a fixed one by default.
        degenerate: as in `eigh`. It also covers a cluster that k cuts.

    Returns:
        The ascending eigenvalues `w`, and the eigenvectors in the columns of `v`, with v^H M v = 1
        and the signs of `eigh`.

    Raises:
        ValueError: for a matrix that is not Hermitian or not finite, an M that is indefinite, or
            singular without a sigma, or a sigma that is an eigenvalue.
        RuntimeError: if ARPACK does not converge. Under jit, JAX chooses the class of both errors.
    """
    check_mode(degenerate)
    matrices = [_as_matrix("A", A)] + ([] if M is None else [_as_matrix("M", M)])
    shapes = [x.shape for x in matrices]
    batches = zip(shapes[0][-3::-1], shapes[-1][-3::-1])
    if shapes[0][-1] != shapes[-1][-1] or any(a != m and 1 not in (a, m) for a, m in batches):
        raise ValueError(f"A has the shape {shapes[0]}, but M has the shape {shapes[-1]}.")
    request = _request(shapes[0][-1], k, sigma, which, tol, maxiter, v0)
    dtype = jnp.promote_types(jnp.result_type(float, *(x.dtype for x in matrices)), jnp.float32)
    others = [jnp.asarray({"sigma": sigma, "v0": v0}[name]) for name in request.traced]
    if v0 is not None:
        if jnp.iscomplexobj(others[-1]) and dtype.kind != "c":
            raise ValueError("v0 must be real for a real matrix, but it is complex.")
        others[-1] = others[-1].astype(dtype)
    return _over_batch(partial(_one_problem, request, degenerate, dtype, others), matrices)
