"""What is measured. This module imports no JAX, whose memory a child process would count."""

from typing import NamedTuple


class Case(NamedTuple):
    """`task` names a table of peers in `measure`. `size` is given to the workload, if not None."""

    task: str
    workload: str
    peer: str
    dtype: str = "float64"
    cpu: str = "host"
    size: int | None = None


TEN_TIMES = {
    "roe_batch": 500_000,
    "euler": 500_000,
    "brusselator": 810,
    "lennard_jones": 26,
    "neo_hookean": 30,
    "rigid_bodies": 17,
}
MAIN = list(TEN_TIMES)
ENERGIES = MAIN[3:]
FIELDS = [
    "embedded_atom",
    "neighbour_list",
    "cloth",
    "power_flow",
    "bundle_adjustment",
    "cart_pole",
]
ORDERS = ["forward", "reverse", "markowitz", "auto", "search"]
SCAN_LENGTHS = [100, 10_000, 1_000_000]

SUITES = {
    "peers": [
        Case("sparse", name, peer)
        for name in MAIN
        for peer in ("simjac", "simjac-xla", "asdex", "casadi", "vmap")
    ],
    "float32": [
        Case("sparse", name, peer, "float32") for name in MAIN for peer in ("simjac", "asdex")
    ],
    "avx2": [
        case
        for name in MAIN
        for case in (Case("sparse", name, "simjac", cpu="avx2"), Case("sparse", name, "asdex"))
    ],
    "scale": [
        case
        for name, size in TEN_TIMES.items()
        for case in (
            Case("sparse", name, "simjac"),
            Case("sparse", name, "simjac", size=size),
            Case("sparse", name, "simjac-reuse", size=size),
        )
    ],
    "fields": [Case("sparse", name, peer) for name in FIELDS for peer in ("simjac", "simjac-xla")],
    "gradients": [Case("gradient", name, peer) for name in ENERGIES for peer in ("simjac", "jax")],
    "nested": [
        *(
            Case(task, name, peer)
            for task in ("product", "force_loss")
            for name in ENERGIES
            for peer in ("simjac", "jax")
        ),
        *(Case(task, name, "simjac") for task in ("sparse", "hessian_loss") for name in ENERGIES),
    ],
    "forces": [Case("forces", "rigid_bodies", peer) for peer in ("simjac", "jax-md")],
    "orders": [Case("order", "roe_flux", order) for order in ORDERS],
    "dense": [
        Case("dense", name, peer, size=size)
        for name, size in [("network", None), *(("pendulum", n) for n in SCAN_LENGTHS)]
        for peer in ("simjac", "jacfwd", "jacrev")
    ],
}
# Modules of this package with a `main` that measures and prints by itself.
SCRIPTS = ["eigh", "spectral", "eigsh", "limits", "second_process", "solves", "jobs", "crystals"]
