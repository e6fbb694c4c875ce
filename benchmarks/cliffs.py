"""Programs one step aside from elements and sums, beside the best peer for each.

    python -m benchmarks.cliffs [--large] [--asdex] [name ...]

A product is one jitted JVP of the function, or of its gradient for a Hessian. JAX's time is the
best of `jacfwd`, `jacrev` and `lax.map` of products; one marked ~ is scaled up from some columns.
The speed-up is timed in turns with it, in a second process.
Each program has a process of its own. This module imports no JAX, whose memory that would count.
"""

import argparse
import json
import os
import sys

from benchmarks.__main__ import python

# The first argument of each, then one that makes its input ten times as large. Where the derivative
# is dense, as for `ewald` and `sinkhorn`, it is the result that grows tenfold.
SIZES = {
    "sparse_product": (50_000, 500_000),
    "orthogonality": (50, 158),
    "diagonal_product": (300, 3000),
    "stepper": (2000, 20_000),
    "unrolled_stepper": (2000, 20_000),
    "arm": (50, 500),
    "cholesky_batch": (300, 3000),
    "ewald": (648, 2049),
    "message_passing": (6, 13),
    "descriptors": (8, 17),
    "seismic": (48, 152),
    "kalman": (500, 5000),
    "softmax_regression": (2000, 20_000),
    "denoiser": (32, 101),
    "sinkhorn": (150, 474),
    "volatility": (5000, 50_000),
    "epidemic": (500, 5000),
    "trajectory": (500, 5000),
    "experts": (4, 13),
    "unrolled_filter": (10, 100),
    "conjugate_gradients": (200, 632),
    "collocation": (1000, 10_000),
    "registration": (64, 202),
    "spin_glass": (1000, 3162),
    "truss": (300, 949),
    "spanning_trees": (200, 632),
    "mean_field": (40, 126),
}
TRAINING = {"message_training": (6, 13), "descriptor_training": (8, 17)}


def measured(job: str, name: str, size: int) -> dict:
    # With no thread to spare, jaxlib 0.10.2 deadlocks in its own batches of LAPACK calls.
    spare = name == "cholesky_batch" or (job, name) == ("products", "arm")
    threads = {"PJRT_NPROC": str((os.cpu_count() or 1) + 6)} if spare else {}
    worked, text = python("-m", "benchmarks.cliff_measure", job, name, str(size), **threads)
    return json.loads(text.splitlines()[-1]) if worked else {"failure": text[:200]}


def matrix_row(name: str, size: int, with_asdex: bool) -> list[str]:
    if "failure" in (own := measured("matrix", name, size)):
        return [own["failure"]]
    if "failure" in (peers := measured("products", name, size)):
        return [f"JAX's products: {peers['failure']}"]
    in_turns = peers.pop("simjac")
    if with_asdex and "seconds" in (coloured := measured("asdex", name, size)):
        peers["asdex"] = coloured["seconds"]
    best = min(peers, key=peers.get)
    return [
        f"{own['entries']:,}",
        f"{own['setup']:.1f}",
        f"{own['peak'] / 1e9:.2f}",
        f"{own['seconds'] * 1e3:,.2f}",
        f"{own['seconds'] / own['product']:,.1f}",
        f"{peers[best] * 1e3:,.2f} ({best})",
        f"{peers[best] / in_turns:,.2f}",
    ]


def training_row(name: str, size: int, _: bool) -> list[str]:
    if "failure" in (own := measured("training", name, size)):
        return [own["failure"]]
    times = [f"{own[key] * 1e3:,.2f}" for key in ("seconds", "jax")]
    return [f"{own['setup']:.1f}", *times, f"{own['jax'] / own['seconds']:.2f}"]


MATRIX = "Entries|Set-up, s|Peak, GB|Run, ms|In products|Best peer, ms|Speed-up".split("|")
TABLES = [
    (SIZES, matrix_row, MATRIX),
    (TRAINING, training_row, ["Set-up, s", "Step, ms", "JAX, ms", "Speed-up"]),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--large", action="store_true", help="at ten times the size")
    parser.add_argument("--asdex", action="store_true", help="try asdex's colouring as a peer too")
    options, known = parser.parse_args(), [*SIZES, *TRAINING]
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown programs {sorted(unknown)}; choose from {known}")
    failed = False
    for sizes, row, headings in TABLES:
        if names := [name for name in options.names or sizes if name in sizes]:
            print(f"\n| Program | {' | '.join(headings)} |\n|{'---|' * (len(headings) + 1)}")
        for name in names:
            size = sizes[name][options.large]
            cells = row(name, size, options.asdex)
            failed |= len(cells) == 1
            print(f"| `{name}({size})` | {' | '.join(cells)} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
