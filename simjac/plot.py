"""Pictures through matplotlib. Each function draws on `ax`, saves to `path`, and returns the axes.

With a `path` and no `ax`, pyplot is left alone, so that no display is needed.
"""

import os
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import scipy.ndimage
import scipy.sparse
from jax.typing import ArrayLike

from simjac._common.extras import optional
from simjac.crystal import Phonons
from simjac.crystal._bands import half_mesh
from simjac.sparse import to_scipy

__all__ = ["bands", "density_of_states", "energy_drift", "graph", "sparsity", "spectrum"]

_Path = str | os.PathLike[str] | None
_MAX_PIXELS = 512  # along one side of a sparsity pattern
_MAX_VERTICES = 150
_DENSITY_BINS = 2000


def _axes(ax: Any, path: _Path, size: tuple[float, float]) -> Any:
    if ax is not None:
        return ax
    if path is None:
        return optional("matplotlib.pyplot", "plot").subplots(figsize=size, layout="constrained")[1]
    return optional("matplotlib.figure", "plot").Figure(size, layout="constrained").subplots()


def _saved(ax: Any, path: _Path) -> Any:
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        ax.figure.savefig(path)
    return ax


def _series(name: str, values: Any) -> np.ndarray:
    values = np.asarray(values)
    if values.ndim != 1 or values.size == 0 or values.dtype.kind not in "fiu":
        raise ValueError(
            f"{name} must be a non-empty vector of real numbers, but found {values.dtype} of shape "
            f"{values.shape}."
        )
    return values


def sparsity(matrix: Any, *, ax: Any = None, path: _Path = None) -> Any:
    """The stored entries of a BCOO, BCSR or SciPy matrix, or the non-zeros of a dense one.

    Past 512 rows or columns, a pixel stands for a block, and is dark if the block has an entry.
    """
    if len(shape := np.shape(matrix)) != 2 or 0 in shape:
        raise ValueError(f"sparsity needs a matrix with rows and columns, but found shape {shape}.")
    if not scipy.sparse.issparse(matrix):
        matrix = to_scipy(matrix) if hasattr(matrix, "nse") else np.asarray(matrix)
    entries = scipy.sparse.coo_array(matrix)
    pixels = np.zeros(np.minimum(shape, _MAX_PIXELS), bool)
    places = zip(entries.coords, pixels.shape, shape)
    pixels[tuple(index.astype(np.int64) * side // size for index, side, size in places)] = True
    ax = _axes(ax, path, (4.8, 4.8))
    extent = (-0.5, shape[1] - 0.5, shape[0] - 0.5, -0.5)
    aspect = "equal" if max(shape) <= 8 * min(shape) else "auto"
    ax.imshow(pixels, cmap="Blues", vmin=0, vmax=1, extent=extent, aspect=aspect)
    ax.locator_params(integer=True)
    ax.set(xlabel="column", ylabel="row", title=f"{shape[0]} × {shape[1]}, {entries.nnz:,} entries")
    return _saved(ax, path)


def spectrum(
    values: Any,
    *,
    rtol: float | None = None,
    label: str = "eigenvalue",
    ax: Any = None,
    path: _Path = None,
) -> Any:
    """A line at each distinct value, as tall as its multiplicity.

    Args:
        values: eigenvalues or frequencies, or the result of `sj.simulate.normal_modes`.
        rtol: values closer than this share of the largest are one; by default 1e-6, or 1e-4 in
            float32.
        label: of the horizontal axis.
    """
    values = np.sort(_series("values", getattr(values, "eigenvalues", values)))
    if not np.isfinite(values).all():
        raise ValueError("The values hold NaN or inf; leave those out.")
    if rtol is None:
        rtol = 1e-4 if values.dtype == np.float32 else 1e-6
    levels, width, rest = [], rtol * np.abs(values).max(), values
    while len(rest):  # no wider than that, or a dense spectrum would chain into one line
        level, rest = np.split(rest, [np.searchsorted(rest, rest[0] + width, "right")])
        levels.append(level)
    counts = [len(level) for level in levels]
    ax = _axes(ax, path, (6.4, 3.2))
    ax.stem([level.mean() for level in levels], counts, basefmt=" ")
    ax.locator_params(axis="y", integer=True)
    ax.set(ylabel="multiplicity", ylim=(0, max(counts) + 0.5))
    ax.set_xlabel(label, parse_math=False)
    return _saved(ax, path)


def _require_phonons(caller: str, phonons: Any) -> None:
    if not isinstance(phonons, Phonons):
        raise TypeError(
            f"{caller} needs sj.crystal.phonons(...), but found {type(phonons).__name__}."
        )


def _legs(cell: np.ndarray, route: str | None) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    """The straight pieces of ASE's path, by the names of their ends, and where those lie."""
    # ASE's tolerances are for a cell in ångströms, and it knows the right-handed ones.
    size = np.abs(cell).max()
    volume = np.linalg.det(cell / size)
    standard = (
        optional("ase.cell", "files").Cell(4 * cell / size / np.cbrt(volume)).bandpath(npoints=0)
    )
    runs = optional("ase.dft.kpoints", "files").parse_path_string(route or standard.path)
    legs = [leg for run in runs for leg in zip(run, run[1:]) if leg[0] != leg[1]]
    if not legs or not {name for leg in legs for name in leg} <= standard.special_points.keys():
        raise ValueError(
            f"The route {route!r} must join at least two of this lattice's points, which are "
            f"{', '.join(standard.special_points)}. The standard one is {standard.path!r}."
        )
    return legs, standard.special_points


def bands(
    phonons: Any,
    route: str | None = None,
    *,
    samples: int = 300,
    unit: float = 1.0,
    label: str = "frequency",
    ax: Any = None,
    path: _Path = None,
) -> Any:
    """The frequencies along straight lines between special points of the Brillouin zone.

    Args:
        phonons: from `sj.crystal.phonons`.
        route: ASE's names of the points, as in "GXWL,UX"; by default its standard path.
        samples: about how many wave vectors to take in all.
        unit: multiplies each ω.
        label: of the vertical axis.
    """
    _require_phonons("bands", phonons)
    cell = np.asarray(phonons.cell, float)
    legs, points = _legs(cell, route)
    dual = np.linalg.inv(cell / np.abs(cell).max()).T
    lengths = np.array([np.linalg.norm((points[b] - points[a]) @ dual) for a, b in legs])
    edges = np.concatenate([[0], np.cumsum(lengths)]) / lengths.sum()
    # Just short of each end, since a polar crystal's bands at Γ depend on the way there.
    shares = [np.linspace(1e-4, 1 - 1e-4, 2 + int(samples * part)) for part in np.diff(edges)]
    q = [points[a] + t[:, None] * (points[b] - points[a]) for (a, b), t in zip(legs, shares)]
    found = unit * np.asarray(phonons.frequencies(np.concatenate(q)), float)
    ax = _axes(ax, path, (6.4, 4.0))
    for k, piece in enumerate(np.split(found, np.cumsum(list(map(len, q)))[:-1])):
        ax.plot(edges[k] + shares[k] * (edges[k + 1] - edges[k]), piece, color="C0", linewidth=1)
    before, after = [legs[0][0], *(b for _, b in legs)], [*(a for a, _ in legs), legs[-1][1]]
    names = [a if a == b else f"{a}|{b}" for a, b in zip(before, after)]
    ax.set_xticks(edges, [name.replace("G", "Γ") for name in names])
    ax.grid(axis="x", color="0.8")
    ax.set(xlim=(0, 1), ylim=(min(1.05 * found.min(), 0), None))
    ax.set_ylabel(label, parse_math=False)
    return _saved(ax, path)


def density_of_states(
    phonons: Any,
    mesh: Any = 16,
    *,
    width: float | None = None,
    unit: float = 1.0,
    label: str = "frequency",
    ax: Any = None,
    path: _Path = None,
) -> Any:
    """The modes of one cell per unit of frequency; the area under it is the number of bands.

    Args:
        phonons, unit, label: as in `bands`.
        mesh: as in `Phonons.free_energy`.
        width: of the Gaussian that smooths it, in the unit of the axis; by default 1% of the range.
    """
    _require_phonons("density_of_states", phonons)
    q, shares = half_mesh(mesh, float)
    found = unit * np.asarray(phonons.frequencies(q), float)
    if width is None:
        width = 0.01 * (np.abs(found).max() or 1)
    if not (0 < width < np.inf and np.isfinite(found).all()):
        raise ValueError(
            f"The frequencies must be finite and the width positive, but it is {width}."
        )
    span = found.min() - 5 * width, found.max() + 5 * width
    weights = np.broadcast_to(shares[:, None], found.shape)
    counts, edges = np.histogram(found, _DENSITY_BINS, span, weights=weights)
    step = edges[1] - edges[0]
    density = scipy.ndimage.gaussian_filter1d(counts, width / step, mode="constant") / step
    ax = _axes(ax, path, (6.4, 3.2))
    ax.plot(edges[:-1] + step / 2, density, linewidth=1)
    ax.set(xlim=span, ylim=(0, None), ylabel="density of states")
    ax.set_xlabel(label, parse_math=False)
    return _saved(ax, path)


def energy_drift(
    energies: ArrayLike, times: ArrayLike | None = None, *, ax: Any = None, path: _Path = None
) -> Any:
    """The change of the total energy along a trajectory, relative to its first value unless 0."""
    total = _series("energies", energies).astype(float)
    when = np.arange(len(total)) if times is None else _series("times", times)
    if len(when) != len(total):
        raise ValueError(f"Found {len(when)} times for {len(total)} energies; give one for each.")
    ax = _axes(ax, path, (6.4, 3.2))
    ax.plot(when, (total - total[0]) / (abs(total[0]) or 1), linewidth=0.8)
    ax.set(
        xlabel="frame" if times is None else "time",
        ylabel="(E − E₀) / |E₀|" if total[0] else "E − E₀",
    )
    return _saved(ax, path)


def _layout(shown: Any) -> dict[int, tuple[float, float]]:
    """Each vertex in the row of its longest path from an input, near its predecessors."""
    before: dict[int, list[int]] = {vertex: [] for vertex in shown.names}
    for source, target in shown.edges:
        before[target].append(source)
    depth: dict[int, int] = {}
    rows = defaultdict(list)
    for vertex in TopologicalSorter(before).static_order():
        depth[vertex] = 1 + max((depth[source] for source in before[vertex]), default=-1)
        rows[depth[vertex]].append(vertex)
    places: dict[int, tuple[float, float]] = {}
    for level, row in sorted(rows.items()):
        row.sort(key=lambda v: np.mean([places[source][0] for source in before[v]] or [v]))
        stagger = 0.3 * (level % 3 - 1) * (level > 0)  # so that long edges miss the rows between
        places |= {v: (i - (len(row) - 1) / 2 + stagger, -level) for i, v in enumerate(row)}
    return places


def graph(plan: Any, kernel: int = 0, *, ax: Any = None, path: _Path = None) -> Any:
    """The elimination graph of a small function, each vertex marked with its turn in the order.

    Args:
        plan: from `sj.explain`.
        kernel: which of `plan.graphs` to draw; one of over 150 vertices is refused.
    """
    if not hasattr(plan, "graphs"):
        raise TypeError(f"graph needs sj.explain(f, x), but found {type(plan).__name__}.")
    if not 0 <= kernel < len(plan.graphs):
        raise ValueError(f"The plan has {len(plan.graphs)} graph(s), and so no graph {kernel}.")
    shown = plan.graphs[kernel]
    if len(shown.names) > _MAX_VERTICES:
        raise ValueError(
            f"This graph has {len(shown.names)} vertices, and more than {_MAX_VERTICES} cannot be "
            "read. Draw a smaller part of the function, or print the plan."
        )
    places = _layout(shown)
    turns = {v: i for i, v in enumerate((v for v in plan.order if v in places), start=1)}
    x, y = np.array(list(places.values()), float).reshape(-1, 2).T
    left, right, bottom = x.min(initial=0) - 0.7, x.max(initial=0) + 0.7, y.min(initial=0) - 0.6
    ax = _axes(ax, path, (max(4.8, right - left), max(3.2, 0.7 * (1 - bottom))))
    boxes = {}
    for vertex, place in places.items():
        colour = "C0" if vertex in shown.inputs else "C1" if vertex in shown.outputs else "0.6"
        text = shown.names[vertex] + (f"\n#{turns[vertex]}" if vertex in turns else "")
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour, "linewidth": 1.5}
        boxes[vertex] = ax.text(
            *place, text, ha="center", va="center", size=8, bbox=box, parse_math=False
        ).get_bbox_patch()
    for source, target in shown.edges:
        arrow = {
            "arrowstyle": "->",
            "color": "0.4",
            "patchA": boxes[source],
            "patchB": boxes[target],
        }
        ax.annotate("", places[target], places[source], arrowprops=arrow, zorder=4)
    ax.set(xlim=(left, right), ylim=(bottom, 0.6))
    ax.set_title("inputs blue, outputs orange; # is the turn to be eliminated", size=9)
    ax.set_axis_off()
    return _saved(ax, path)
