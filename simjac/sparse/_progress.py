"""Progress bars for the passes over a factor's fronts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from simjac._common.extras import optional
from simjac.sparse._tree import Front, Tree

_is_shown = ContextVar("progress", default=False)


@contextmanager
def showing(progress: bool) -> Iterator[None]:
    token = _is_shown.set(progress)
    try:
        yield
    finally:
        _is_shown.reset(token)


def _work(front: Front) -> int:
    return (front.width + len(front.below)) ** 3 - len(front.below) ** 3


def through(tree: Tree, title: str, direction: int = 1) -> Iterator[tuple[int, Front]]:
    """The fronts with their numbers, from the leaves or, for direction −1, from the roots."""
    numbered = list(enumerate(tree.fronts))[::direction]
    if not _is_shown.get():
        yield from numbered
        return
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    tqdm = optional("tqdm.auto", "progress").tqdm
    with tqdm(desc=title, total=sum(map(_work, tree.fronts)), bar_format=layout) as bar:
        for number, front in numbered:
            yield number, front
            bar.update(_work(front))
