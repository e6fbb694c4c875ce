"""A long loop that can be recorded, watched, and differentiated in little memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from simjac._common.extras import optional

_FLAT_UP_TO = 1024  # steps; a longer stretch gets checkpoints of its own
_PROGRESS_UPDATES = 200


class _Progress:
    """A bar for each run of the compiled loop."""

    def __init__(self, total: int, title: str) -> None:
        self.total, self.title = total, title
        self.new_bar = optional("tqdm.auto", "progress").tqdm
        self.bar: Any = None

    def __call__(self, done: Any) -> None:
        if self.bar is None:
            self.bar = self.new_bar(total=self.total, unit="step", desc=self.title)
        self.bar.update(int(done) - self.bar.n)
        if done >= self.total:
            self.bar.close()
            self.bar = None


def repeat(
    step: Callable[[Any, jax.Array], Any],
    state: Any,
    steps: int,
    observe: Callable[[Any], Any],
    every: int | None,
    progress: str | None,
    checkpoint: bool,
) -> tuple[Any, Any]:
    """Applies `step(state, active)`, and stacks `observe(state)` after each `every` steps.

    `progress` is the title of a progress bar, if one is wanted.

    The loop runs in equal stretches, so that the step is compiled once; the steps that pad the
    last stretch are not `active`, and must change nothing. With `checkpoint`, reverse mode keeps
    a state for each stretch and recomputes the rest, which needs memory for about 2 √steps states.
    """
    keep = (lambda f: jax.checkpoint(f, prevent_cse=False)) if checkpoint else (lambda f: f)
    stretch = max(min(every or math.isqrt(steps), steps), 1)
    stretches = -(-steps // stretch)
    inner = math.isqrt(stretch) if checkpoint and stretch > _FLAT_UP_TO else stretch

    def run(body: Any, length: int, stride: int) -> Any:
        """Calls `body(state, left)` for each `stride` of `length`, with the active steps left."""

        def loop(state: Any, left: jax.Array) -> Any:
            lefts = jnp.minimum(left, length) - jnp.arange(0, length, stride)
            return jax.lax.scan(lambda s, n: (keep(body)(s, n), None), state, lefts)[0]

        return loop

    advance = run(lambda state, left: step(state, left > 0), inner, 1)
    if inner < stretch:
        advance = run(advance, stretch, inner)
    bar = _Progress(steps, progress) if progress else None
    interval = max(stretches // _PROGRESS_UPDATES, 1)

    def frame(state: Any, index: jax.Array) -> tuple[Any, Any]:
        state = keep(advance)(state, steps - index * stretch)
        if bar is not None:
            due = (index % interval == 0) | (index == stretches - 1)
            done = jnp.minimum((index + 1) * stretch, steps)
            jax.lax.cond(due, lambda: jax.debug.callback(bar, done), lambda: None)
        return state, observe(state) if every else None

    state, frames = jax.lax.scan(frame, state, jnp.arange(stretches))
    return state, jax.tree.map(lambda a: a[: steps // every], frames) if every else None
