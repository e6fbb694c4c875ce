"""Runs NumPy code on the matrices, directly or from inside a compiled program.

A callback that itself calls JAX can deadlock. So under jit the solver of an Operator runs in a
thread of its own, and a `while_loop` serves it: each pass hands over one product and takes the next
request.

If the program fails, as when a product raises, nothing tells the thread, which may hold the lock
that SciPy 1.15 puts on ARPACK. So a solver that waits too long for a product gives up. If the
product was only slow, the loop starts a more patient one.
"""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.linalg import LinearOperator

from simjac.linalg._eigsh.matrices import Dense, Entries, Form, Implicit, split

# (a function that gives the SciPy matrices, *the other operands) -> results
Task = Callable[..., Sequence[np.ndarray]]
# (the number of a matrix, a vector) -> their product
Multiply = Callable[[int, np.ndarray], Any]

_FINISHED, _GAVE_UP = -1, -2
_PATIENCE = 1.0  # seconds, at the first attempt


def _double(x: Any) -> np.ndarray:
    x = np.asarray(x)
    return x.astype(np.promote_types(x.dtype, float)) if x.dtype.kind in "fc" else x


def _run(
    task: Task, forms: Sequence[Form], results: Any, multiply: Multiply | None, *operands: Any
) -> list[np.ndarray]:
    groups, others = split(forms, operands)

    def matrix(number: int, form: Form) -> Any:
        if isinstance(form, Dense | Entries):
            return form.to_scipy([_double(x) for x in groups[number]])

        def matvec(x: np.ndarray) -> np.ndarray:
            assert multiply is not None
            unit = np.abs(x).max() or 1.0  # The solver's vectors may not fit in float32.
            return unit * _double(multiply(number, (x.ravel() / unit).astype(form.dtype)))

        def matmat(x: np.ndarray) -> np.ndarray:
            return np.array([matvec(column) for column in x.T], dtype).reshape(-1, form.n).T

        dtype = np.promote_types(form.dtype, float)
        return LinearOperator((form.n, form.n), matvec, matmat=matmat, dtype=dtype)

    found = task(lambda: list(itertools.starmap(matrix, enumerate(forms))), *map(_double, others))
    return [np.asarray(x, like.dtype) for x, like in zip(found, results)]


class _Solver:
    """A task in its own thread, which stops whenever it needs a product."""

    running: dict[int, "_Solver"] = {}
    _numbers = itertools.count()

    def __init__(self, run: Callable[[Multiply], Any], patience: float):
        self._patience, self._began = patience, time.monotonic()
        self.ticket = next(self._numbers) % (2**31 - 1) + 1
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.running[self.ticket] = self
        threading.Thread(target=self._work, args=(run,), name="eigsh", daemon=True).start()

    def _work(self, run: Callable[[Multiply], Any]) -> None:
        try:
            self.outcome = run(self._multiply)
        except queue.Empty:
            del self.running[self.ticket]
            self.requests.put((_GAVE_UP, None))
            return
        except BaseException as error:
            self.outcome = error
        self.requests.put((_FINISHED, None))

    def _multiply(self, number: int, x: np.ndarray) -> Any:
        self.requests.put((number, x))
        # The more work there is to lose, the longer it waits.
        return self.replies.get(timeout=self._patience + (time.monotonic() - self._began) / 10)

    def next_request(self, blank: np.ndarray) -> tuple[Any, ...]:
        number, x = self.requests.get()
        ticket = 0 if number == _GAVE_UP else self.ticket
        return np.int32(ticket), np.int32(number), blank if x is None else x


def _serve(
    run: Callable[..., Any], forms: Sequence[Form], results: Any, operands: Sequence[Array]
) -> list[Array]:
    groups, _ = split(forms, operands)
    blank = np.zeros(forms[0].n, forms[0].dtype)
    state = np.int32(0), np.int32(0), blank  # the solver's ticket, which matrix, and the vector

    def start(attempts: Any, *operands: Any) -> Any:
        copies = [np.array(x) for x in operands]
        patience = _PATIENCE * 4.0 ** int(np.asarray(attempts))
        return _Solver(lambda multiply: run(multiply, *copies), patience).next_request(blank)

    def reply(ticket: Any, product: Any) -> Any:
        solver = _Solver.running.get(int(np.asarray(ticket)))
        if solver is None:
            return state
        solver.replies.put(np.array(product))
        return solver.next_request(blank)

    def finish(ticket: Any) -> Any:
        outcome = _Solver.running.pop(int(np.asarray(ticket))).outcome
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def answer(ticket: Array, number: Array, x: Array) -> Any:
        products = [
            partial(form.matvec, arrays) if isinstance(form, Implicit) else jnp.zeros_like
            for form, arrays in zip(forms, groups)
        ]
        return jax.pure_callback(reply, state, ticket, jax.lax.switch(number, products, x))

    def advance(carry: Any) -> Any:
        request, attempts = carry
        # Started inside the loop, so that XLA cannot share one solver between two loops.
        begin = lambda *_: jax.pure_callback(start, state, attempts, *operands)
        fresh = request[0] == 0
        return jax.lax.cond(fresh, begin, answer, *request), attempts + fresh.astype(np.int32)

    unfinished = lambda carry: carry[0][1] != _FINISHED
    (ticket, _, _), _ = jax.lax.while_loop(unfinished, advance, (state, np.int32(0)))
    return jax.pure_callback(finish, results, ticket)


def on_host(
    task: Task, forms: Sequence[Form], results: Any, operands: Sequence[Array], traced: bool
) -> list[Array]:
    """Runs `task` on the operands: first the arrays of each form, then any others."""
    results = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results]
    run = partial(_run, task, forms, results)
    implicit = {i: form for i, form in enumerate(forms) if isinstance(form, Implicit)}
    if traced:
        if implicit:
            return _serve(run, forms, results, operands)
        return jax.pure_callback(partial(run, None), results, *operands)
    groups, _ = split(forms, operands)
    products = {i: jax.jit(form.matvec) for i, form in implicit.items()}
    return [jnp.asarray(x) for x in run(lambda i, x: products[i](groups[i], x), *operands)]
