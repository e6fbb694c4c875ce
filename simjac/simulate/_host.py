"""Running a search on the host, in float64 NumPy, while JAX evaluates the energy for it.

A routine is a generator: it yields the points at which it wants forces or a Hessian, and is sent
them. Where the values are known, a Python loop serves it. Under `jit` and `vmap` a `while_loop`
does, through callbacks. Those never call JAX, since a callback that does can deadlock.
"""

import itertools
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from simjac._common.extras import optional
from simjac._common.operands import known
from simjac._common.refusal import Fault
from simjac.simulate._chart import Configuration, pinned, positions
from simjac.simulate._faults import Refusal, encoded, failure_faults
from simjac.simulate._potential import Lists, Potential, jit_by_program
from simjac.simulate._solves import assemble

T = TypeVar("T")
Asking = Generator[tuple[int, Configuration], Any, T]

_BEGIN, _FORCES, _HESSIAN, _END, _DONE = range(5)  # `_loop` relies on this order


class Point(NamedTuple):
    x: Configuration  # in the energy's own type
    value: float
    gradient: np.ndarray  # zero where `fixed`
    fixed: np.ndarray | None

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())

    @property
    def eps(self) -> float:
        return float(np.finfo(positions(self.x).dtype).eps)

    @property
    def faintest(self) -> float:
        """The least number whose type can still hold half its digits' worth of change."""
        return float(np.finfo(positions(self.x).dtype).tiny) / self.eps**0.5


def sample(x: Configuration, like: Configuration) -> Asking[Point]:
    """The energy and its gradient at x, once that is rounded to the type of `like` and pinned."""
    x = jax.tree.map(lambda a, b: a.astype(b.dtype), x, like)
    x, fixed, (value, gradient) = yield _FORCES, x
    gradient = gradient if fixed is None else np.where(fixed, 0, gradient)
    return Point(x, float(value), gradient.astype(float), fixed)


def hessian_at(point: Point) -> Asking[scipy.sparse.csr_array]:
    *_, (data, indices) = yield _HESSIAN, point.x
    return assemble(data, indices, point.gradient.size)


class Routine(NamedTuple):
    """`run(x, *operands)` must ask last about the point that its result describes."""

    run: Callable[..., Asking[Any]]
    shapes: Callable[[Configuration], Any]  # of its result
    title: str | None = None  # of a progress bar, if one is wanted


class Outcome(NamedTuple):
    result: Any  # zeros after a failure
    faults: list[Fault]
    potential: Potential  # with neighbour lists that are current where the routine ended
    list_errors: jax.Array  # for each list, any that may have caused a failure


class _Dialogue:
    """One run of a routine. `want` and `x` are its latest question."""

    def __init__(self, routine: Routine, x: Configuration, fixed: Any, operands: Any) -> None:
        self.start, self.fixed = x, fixed
        self.questions = routine.run(x, *operands)
        self.shapes = routine.shapes(x)
        self.result = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), self.shapes)
        self.want, self.x, self.verdict = _BEGIN, x, encoded(None, positions(x).dtype)
        self.bar = None
        if routine.title:
            self.bar = optional("tqdm.auto", "progress").tqdm(desc=routine.title, unit=" steps")
        self.tell(None)

    def _show(self, answer: Any) -> None:
        if self.bar is not None and self.want == _FORCES:
            forces = answer[1] if self.fixed is None else answer[1][~self.fixed]
            self.status = f"largest residual {np.abs(forces).max(initial=0):.1e}"
        elif self.bar is not None and self.want == _HESSIAN:
            self.bar.set_postfix_str(self.status, refresh=False)
            self.bar.update()

    def tell(self, answer: Any) -> None:
        self._show(answer)
        with np.errstate(all="ignore"):
            try:
                self.want, x = self.questions.send(answer and (self.x, self.fixed, answer))
                self.x = pinned(x, self.start, self.fixed)
                return
            except StopIteration as stop:
                self.result = jax.tree.map(
                    lambda s, a: np.asarray(a, s.dtype), self.shapes, stop.value
                )
            except Refusal as refusal:
                self.verdict = encoded(refusal, positions(self.x).dtype)
        self.want = _END
        if self.bar is not None:
            self.bar.close()

    def ending(self) -> tuple[Any, ...]:
        return self.result, *self.verdict


_forces = jit_by_program(Potential.value_and_gradient)
_is_due = jit_by_program(Potential.is_due)


@jit_by_program
def hessian_entries(potential: Potential, x: Configuration) -> tuple[jax.Array, jax.Array]:
    matrix = potential.hessian(x)
    return matrix.data, matrix.indices


@jit_by_program
def _refreshed(potential: Potential, x: Configuration) -> tuple[Lists, jax.Array]:
    potential, errors = potential.refreshed(x)
    return potential.lists, errors


def _spoilt(answer: Any) -> Any:
    """What is known of a point where a neighbour list has failed."""
    return tuple(a * np.nan if a.dtype.kind == "f" else a for a in answer)


def _directly(routine: Routine, potential: Potential, *given: Any) -> Any:
    dialogue = _Dialogue(routine, *jax.tree.map(np.asarray, given))
    errors = none = np.zeros(len(potential.lists), np.uint8)
    potential = jax.device_put(potential)
    while dialogue.want != _END:
        met: Any = none
        if potential.lists and _is_due(potential, dialogue.x):
            lists, met = _refreshed(potential, dialogue.x)
            potential, errors = potential.with_lists(lists), errors | np.asarray(met)
        evaluate = _forces if dialogue.want == _FORCES else hessian_entries
        answer = tuple(map(np.asarray, evaluate(potential, dialogue.x)))
        dialogue.tell(_spoilt(answer) if met.any() else answer)
    return dialogue.ending(), potential.lists, errors


_open: dict[int, _Dialogue] = {}
_tickets = itertools.count()


def _begin(routine: Routine, *given: Any) -> Any:
    ticket = next(_tickets) % 2**31
    dialogue = _open[ticket] = _Dialogue(routine, *jax.tree.map(np.array, given))
    return np.int32(ticket), np.int32(dialogue.want), dialogue.x


def _reply(ticket: Any, answer: Any, errors: Any) -> Any:
    dialogue = _open.pop(int(ticket))  # so that an exception leaves nothing behind
    answer = tuple(map(np.asarray, answer))
    dialogue.tell(_spoilt(answer) if np.asarray(errors).any() else answer)
    _open[int(ticket)] = dialogue
    return np.int32(ticket), np.int32(dialogue.want), dialogue.x


def _loop(routine: Routine, potential: Potential, x: Configuration, *rest: Any) -> Any:
    """Every callback is inside the loop, so that XLA can neither merge nor hoist one."""
    potential, x, rest = jax.lax.stop_gradient((potential, x, rest))
    shaped = lambda tree: jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)
    question = jnp.int32(0), jnp.int32(_BEGIN), x
    nothing = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), routine.shapes(x))
    ending = nothing, *encoded(None, positions(x).dtype)

    def begin(state: Any) -> Any:
        first = jax.pure_callback(partial(_begin, routine), shaped(question), x, *rest)
        return first, *state[1:]

    def serve(state: Any) -> Any:
        (ticket, want, y), ending, lists, errors = state
        current, met = potential.with_lists(lists).refreshed(y)

        def reply(evaluate: Callable[..., Any]) -> Any:
            return jax.pure_callback(_reply, shaped(question), ticket, evaluate(current, y), met)

        replies = partial(reply, _forces), partial(reply, hessian_entries)
        return jax.lax.cond(want == _FORCES, *replies), ending, current.lists, errors | met

    def end(state: Any) -> Any:
        ticket, _, y = state[0]
        found = jax.pure_callback(lambda t: _open.pop(int(t)).ending(), shaped(ending), ticket)
        return (ticket, jnp.int32(_DONE), y), found, *state[2:]

    return jax.lax.while_loop(
        lambda state: state[0][1] != _DONE,
        lambda state: jax.lax.switch((state[0][1] + 1) // 2, (begin, serve, end), state),
        (question, ending, potential.lists, jnp.zeros(len(potential.lists), jnp.uint8)),
    )[1:]


@partial(jit_by_program, static=1)
def _through_callbacks(routine: Routine, *arguments: Any) -> Any:
    # A batched loop would ask every question of every member, whether it had that one or not.
    leaves, tree = jax.tree.flatten(arguments)
    flat = lambda *leaves: _loop(routine, *jax.tree.unflatten(tree, leaves))
    return jax.custom_batching.sequential_vmap(flat)(*leaves)


def converse(
    routine: Routine, potential: Potential, x: Configuration, *operands: Any, fixed: Any = None
) -> Outcome:
    """Runs the routine, which cannot move what is `fixed`. Nothing it finds is differentiable."""
    leaves, tree = jax.tree.flatten(arguments := (potential, x, fixed, operands))
    if any(known(leaf) is None for leaf in leaves):
        found = _through_callbacks(routine, *jax.lax.stop_gradient(arguments))
    else:
        with jax.core.eval_context():
            found = _directly(routine, *jax.tree.unflatten(tree, map(known, leaves)))
    (result, code, details), lists, errors = found
    faults = failure_faults(code, details)
    return Outcome(result, faults, potential.with_lists(lists), errors * (code != 0))
