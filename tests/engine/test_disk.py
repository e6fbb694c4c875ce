"""Plans and machine code are kept beside JAX's compilation cache, and never give a stale answer."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.checks import assert_close
from jax import lax
from platforms import needs_cpu

import simjac as sj
from simjac._engine import cache, compiled, registry
from simjac._engine.backends.llvm import host

X = jnp.linspace(0.3, 1.4, 9)


@pytest.fixture
def work(tmp_path, monkeypatch):
    """Gives a function that runs its argument as a new process would, and lists what was made."""
    made, before = [], jax.config.jax_compilation_cache_dir
    for module, name in ((compiled, "plan"), (host, "_compile")):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, own=own: made.append(own.__name__) or own(*a))

    def run(fun):
        made.clear(), cache._recent.clear(), cache._alive.clear(), gc.collect()
        return jax.block_until_ready(fun()), set(made)

    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield run
    jax.config.update("jax_compilation_cache_dir", before)


def curvature(k):
    return sj.hessian(lambda x: jnp.sum(jnp.sinh(k * x) + jax.nn.relu(x)), sparse=True)


@needs_cpu
def test_a_second_process_plans_and_compiles_nothing_unless_entries_are_damaged(work, tmp_path):
    both = jax.value_and_grad(lambda x: curvature(3)(x).data.sum())
    for is_damaged, expected in [(0, {"plan", "_compile"}), (0, set()), (1, {"plan", "_compile"})]:
        for file in (tmp_path / "simjac").iterdir() if is_damaged else ():
            file.write_bytes(file.read_bytes()[:-1])
        (value, slope), made = work(lambda: jax.jit(lambda x: both(x))(X))
        assert_close(value, 9 * np.sinh(3 * X).sum()), assert_close(slope, 27 * np.cosh(3 * X))
        assert made == expected


@needs_cpu
def test_other_constants_and_rules_are_other_entries(work, monkeypatch):
    monkeypatch.setattr(registry, "_rules", dict(registry._rules))
    for k in (2, 5):
        assert_close(work(lambda k=k: curvature(k)(X).data)[0], k * k * np.sinh(k * X))
        ruled = jax.custom_jvp(lambda x: x)
        ruled.defjvps(lambda t, _, x, k=k: k * t)
        assert work(lambda f=ruled: sj.grad(f)(1.0))[0] == k
        wide = jax.custom_jvp(lambda *args: args[0])  # too many operands to compare its rule
        wide.defjvp(lambda p, t, k=k: (p[0], k * t[0]), symbolic_zeros=True)
        assert work(lambda f=wide: sj.grad(lambda x: f(x, x, x, x))(1.0))[0] == k
    for k in (2.0, 5.0):
        monkeypatch.setattr(registry, "_revision", -2)
        sj.defelemental(lax.tan_p, lambda x, k=k: (k * x,), override=True)
        assert work(lambda: sj.grad(jnp.tan)(1.0))[0] == k
