"""Turns results into Markdown tables and a plot. What was not measured is left out."""

import math
import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.cases import ENERGIES, FIELDS, MAIN, ORDERS, SCAN_LENGTHS, TEN_TIMES, Case

VERSION = 1
PEERS = {
    "simjac": "simjac",
    "simjac-xla": "simjac, XLA back end",
    "asdex": "asdex",
    "casadi": "CasADi, unassembled",
    "vmap": "`vmap` of the element, assembled",
}
Row = tuple[str, Callable[[str], float]]


def machine() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    parts = [model[1] if model else platform.machine(), f"{os.cpu_count()} cores"]
    parts += ["AVX-512"] if "avx512dq" in text else []
    parts.append(f"Python {platform.python_version()}")
    for package in ("jax", "llvmlite", "asdex", "casadi", "jax-md"):
        parts += [f"{package} {found.version}" for found in metadata.distributions(name=package)]
    return ", ".join(parts)


def summary(figures: dict) -> str:
    if "failure" in figures:
        return f"FAILED: {figures['failure']}"
    return (
        f"{number(1e3 * figures['seconds'])} ms, set-up {figures['setup']:.1f} s, "
        f"{figures['peak'] / 1e9:.2f} GB, error {figures['error']:.0e} {figures['setting']}"
    )


def number(value: float) -> str:
    """To two significant digits, which is all that repeats from run to run."""
    if math.isnan(value):
        return ""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def _table(title: str, columns: Sequence[str], rows: Sequence[Row]) -> str:
    cells = [[label, *(number(figure(column)) for column in columns)] for label, figure in rows]
    cells = [row for row in cells if any(row[1:])]
    lines = [["", *columns], ["---", *["--:"] * len(columns)], *cells]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"### {title}\n\n{body}" if cells else ""


class _Figures:
    def __init__(self, results: dict) -> None:
        self._by_case = {Case(**each["case"]): each for each in results["cases"]}

    def get(self, workload: str, peer="simjac", key="seconds", task="sparse", **variant) -> float:
        return self._by_case.get(Case(task, workload, peer, **variant), {}).get(key, math.nan)

    def row(self, label: str, scale: float, peer="simjac", key="seconds", **variant) -> Row:
        return label, lambda name: scale * self.get(name, peer, key, **variant)

    def each_peer(self, scale: float, key: str) -> list[Row]:
        return [self.row(label, scale, peer, key) for peer, label in PEERS.items()]


def _peer_tables(figures: _Figures) -> Iterator[str]:
    get, row = figures.get, figures.row
    yield _table("Milliseconds for a sparse Jacobian or Hessian", MAIN, [
        *figures.each_peer(1e3, "seconds"),
        row("simjac, AVX2", 1e3, cpu="avx2"),
        row("simjac, float32", 1e3, dtype="float32"),
        row("asdex, float32", 1e3, "asdex", dtype="float32"),
        row("`jit(f)`, or `jit(grad(f))` for a Hessian", 1e3, key="evaluate"),
        row("Writing an array of the result's size", 1e3, key="write"),
    ])  # fmt: skip
    yield _table("How many times faster simjac is", MAIN, [
        *[(f"than {PEERS[p]}", lambda w, p=p: get(w, p) / get(w)) for p in list(PEERS)[2:]],
        ("than asdex, both in float32",
         lambda w: get(w, "asdex", dtype="float32") / get(w, dtype="float32")),
        ("than asdex, with simjac limited to AVX2", lambda w: get(w, "asdex") / get(w, cpu="avx2")),
        ("than asdex, with the XLA back end", lambda w: get(w, "asdex") / get(w, "simjac-xla")),
    ])  # fmt: skip
    yield _table("Seconds to plan and compile", MAIN, figures.each_peer(1, "setup"))
    yield _table("Peak memory, GB", MAIN, figures.each_peer(1e-9, "peak"))

    def large(name: str, key: str, peer: str = "simjac") -> float:
        return get(name, peer, key, size=TEN_TIMES[name])

    def growth(name: str) -> float:
        return (
            large(name, "seconds") / large(name, "entries") / get(name) * get(name, key="entries")
        )

    yield _table("At ten times the size", MAIN, [
        ("Entries", lambda w: large(w, "entries")),
        ("Milliseconds", lambda w: 1e3 * large(w, "seconds")),
        ("Milliseconds, with `SIMJAC_MALLOC=reuse`",
         lambda w: 1e3 * large(w, "seconds", "simjac-reuse")),
        ("Milliseconds to write an array of that size", lambda w: 1e3 * large(w, "write")),
        ("Time for each entry, over that at the default size", growth),
        ("Seconds to plan and compile", lambda w: large(w, "setup")),
        ("Peak memory, GB", lambda w: 1e-9 * large(w, "peak")),
    ])  # fmt: skip


def _other_tables(figures: _Figures) -> Iterator[str]:
    get, row = figures.get, figures.row
    yield _table("Problems from other fields", FIELDS, [
        row("Entries", 1, key="entries"),
        row("Milliseconds", 1e3),
        row("Milliseconds, XLA back end", 1e3, "simjac-xla"),
        row("Milliseconds for `jit(f)`, or `jit(grad(f))` for a Hessian", 1e3, key="evaluate"),
        ("Cost in such evaluations", lambda w: get(w) / get(w, key="evaluate")),
        row("Seconds to plan and compile", 1, key="setup"),
        row("Peak memory, GB", 1e-9, key="peak"),
    ])  # fmt: skip
    for title, task, names, peer in (
        ("Gradients", "gradient", ENERGIES, "jax"),
        ("Hessian-vector products, as `jax.jvp` of the gradient", "product", ENERGIES, "jax"),
        ("`jax.grad` of a loss on the gradient", "force_loss", ENERGIES, "jax"),
        ("Forces on 512 rigid bodies", "forces", ["rigid_bodies"], "jax-md"),
    ):
        yield _table(title, names, [
            row("simjac, milliseconds", 1e3, task=task),
            row(f"{peer}, milliseconds", 1e3, peer, task=task),
            ("Times faster", lambda w, t=task, p=peer: get(w, p, task=t) / get(w, task=t)),
        ])  # fmt: skip

    yield _table("`jax.grad` of a loss on the sparse Hessian", ENERGIES, [
        row("Milliseconds", 1e3, task="hessian_loss"),
        ("Cost in Hessians", lambda w: get(w, task="hessian_loss") / get(w)),
        row("Seconds to plan and compile", 1, key="setup", task="hessian_loss"),
    ])  # fmt: skip

    def of_order(order: str, key: str = "flops") -> float:
        return get("roe_flux", order, key, "order")

    yield _table("Elimination orders on `roe_flux`", ORDERS, [
        ("Operations", of_order),
        ("Over the first three's best", lambda o: of_order(o) / min(map(of_order, ORDERS[:3]))),
        ("Seconds to plan and compile", lambda order: of_order(order, "setup")),
    ])  # fmt: skip

    columns = {"512-wide network": ("network", None)}
    columns |= {f"`scan` of {n:,} steps": ("pendulum", n) for n in SCAN_LENGTHS}

    def dense(column: str, peer: str = "simjac", key: str = "seconds") -> float:
        return get(columns[column][0], peer, key, "dense", size=columns[column][1])

    yield _table("Where nothing is sparse", list(columns), [
        *[(f"{peer}, milliseconds", lambda c, p=peer: 1e3 * dense(c, p))
          for peer in ("simjac", "jacfwd", "jacrev")],
        ("simjac over the better of the two",
         lambda c: dense(c) / min(dense(c, "jacfwd"), dense(c, "jacrev"))),
        ("Seconds to plan and compile", lambda c: dense(c, key="setup")),
    ])  # fmt: skip


def markdown(results: dict) -> str:
    figures = _Figures(results)
    parts = [f"Measured on: {results['machine']}.", *_peer_tables(figures), *_other_tables(figures)]
    for script in results["scripts"]:
        text = script.get("text") or summary(script)
        text = text.strip() if "| --" in text else f"```text\n{text.strip()}\n```"
        parts.append(f"### {script['name']}\n\n{text}")
    failed = [each for each in results["cases"] if "failure" in each]
    if failed:
        lines = [f"{Case(**each['case'])}: {each['failure']}" for each in failed]
        parts.append("### Failures\n\n```text\n" + "\n".join(lines) + "\n```")
    return "\n\n".join(filter(None, parts)) + "\n"


def plot(results: dict, path: Path) -> None:
    """One row of dots for each main workload, on a logarithmic axis of time."""
    from matplotlib.figure import Figure

    figures = _Figures(results)
    rows = [*figures.each_peer(1e3, "seconds"), figures.row("writing the result", 1e3, key="write")]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(
        xscale="log", xlabel="milliseconds a call (less is better)", ylim=(len(MAIN) - 0.5, -0.5)
    )
    axes.set_yticks(range(len(MAIN)), MAIN)
    axes.grid(axis="y", color="0.9")
    for (label, time), marker in zip(rows, "oDs^v|"):
        times = [time(name) for name in MAIN]
        if not all(map(math.isnan, times)):
            axes.plot(times, range(len(MAIN)), marker, markersize=8, label=label.replace("`", ""))
    if axes.lines:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path, dpi=110)
