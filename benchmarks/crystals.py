"""Lattice dynamics of Stillinger and Weber's silicon, beside phonopy and matscipy.

Each side of each job runs in a process of its own, and their answers must agree.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SUPERCELL, STRAIN = [4, 4, 4], 1e-3
CORNERS = np.array([[0, 0, 0], [4, 0, 4], [4, 2, 6], [4, 4, 4], [0, 0, 0]]) / 8  # Γ X W L Γ
# Any nearer Γ, and phonopy takes the acoustic bands for one in its Grüneisen parameters.
SHARES = np.linspace(0.03, 0.97, 50)[:, None]
PATH = np.concatenate([a + SHARES * (b - a) for a, b in zip(CORNERS, CORNERS[1:])])
TOLERANCES = dict(side=1e-5, constants=1e-4, bands=1e-4, gruneisen=1e-3, eigenvalues=1e-5)


def simjac_with_silicon():
    import jax

    import simjac as sj
    from validation import silicon

    jax.config.update("jax_enable_x64", True)
    return jax, sj, silicon


def silicon_simjac():
    jax, sj, si = simjac_with_silicon()
    yield
    energy, near = si.stillinger_weber, dict(cutoff=si.CUTOFF)
    x, cell = sj.crystal.relax(energy, *si.diamond(5.3), **near)
    constants = np.asarray(sj.crystal.elastic_constants(energy, x, cell, **near))

    def bands(x, cell):
        found = sj.crystal.phonons(energy, x, cell, masses=si.MASS, supercell=SUPERCELL, **near)
        return found.frequencies(PATH)

    omega, change = map(np.asarray, jax.jvp(bands, (x, cell), (x, cell)))
    yield dict(
        side=2 * np.asarray(cell)[0, 1],
        constants=constants[[0, 0, 3], [0, 1, 3]],
        bands=si.THZ * omega,
        gruneisen=np.sort(-change / omega / 3),
    )


def displaced(x, cell, supercell, distance, **options):
    from phonopy import Phonopy
    from phonopy.structure.atoms import PhonopyAtoms

    atoms = PhonopyAtoms(["Si"] * len(x), positions=x, cell=cell, masses=[28.0855] * len(x))
    peer = Phonopy(atoms, supercell, primitive_matrix=np.eye(3), **options)
    peer.generate_displacements(distance=distance)
    return peer


def silicon_peer():
    from ase import Atoms
    from ase.build import bulk
    from ase.filters import FrechetCellFilter
    from ase.optimize import BFGS
    from matscipy.calculators.manybody import Manybody
    from matscipy.calculators.manybody.explicit_forms import stillinger_weber as forms
    from matscipy.elasticity import full_3x3x3x3_to_Voigt_6x6
    from phonopy import PhonopyGruneisen

    yield
    atoms = bulk("Si", a=5.3)
    atoms.calc = Manybody(**forms.StillingerWeber(forms.Stillinger_Weber_PRB_31_5262_Si))
    BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-7)
    tensor = atoms.calc.get_property("elastic_constants", atoms)
    constants = full_3x3x3x3_to_Voigt_6x6(tensor, check_symmetry=False)

    def at(scale):
        peer = displaced(scale * atoms.positions, scale * atoms.cell.array, SUPERCELL, 1e-3)
        peer.forces = [
            atoms.calc.get_forces(Atoms(a.symbols, a.positions, cell=a.cell, pbc=True))
            for a in peer.supercells_with_displacements
        ]
        peer.produce_force_constants()
        return peer

    slopes = PhonopyGruneisen(at(1), at(1 + STRAIN), at(1 - STRAIN))
    slopes.set_band_structure([PATH])
    _, _, bands, _, gruneisen = slopes.get_band_structure()
    yield dict(
        side=2 * atoms.cell[0, 1],
        constants=constants[[0, 0, 3], [0, 1, 3]],
        bands=np.sort(bands[0]),
        gruneisen=np.sort(gruneisen[0]),
    )


def alloy():
    """64 atoms with random bond strengths, at rest, so that no symmetry is left."""
    jax, sj, si = simjac_with_silicon()
    rng, (pair, _) = np.random.default_rng(0), si.diamond(5.431)
    sites = [s for s in np.ndindex(4, 4, 4) if sum(s) % 2 == 0]
    x, cell = (5.431 / 2 * np.array(sites)[:, None] + pair).reshape(-1, 3), 10.862 * np.eye(3)
    sizes = rng.uniform(0.97, 1.01, 64)

    def energy(x, cell, neighbor, spread=np.tile):
        own = spread(sizes, len(x) // 64)
        mean = (own[neighbor.i] + jax.numpy.asarray(own)[neighbor.j]) / 2
        return si.stillinger_weber(x, cell, sigma=si.SIGMA * mean[:, None], neighbor=neighbor)

    near = dict(cutoff=1.01 * si.CUTOFF)
    x, cell = sj.crystal.relax(energy, x, cell, fixed_cell=True, **near)
    return energy, np.asarray(x), np.asarray(cell), near


def best_time(call, repeats):
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def alloy_simjac():
    _, sj, si = simjac_with_silicon()
    energy, x, cell, near = alloy()
    yield
    run = lambda: sj.crystal.phonons(energy, x, cell, masses=si.MASS, supercell=2, **near)
    seconds = best_time(lambda: run().force_constants.block_until_ready(), 9)
    yield dict(seconds=seconds, eigenvalues=(si.THZ * run().frequencies(PATH[70])) ** 2)


def alloy_peer():
    jax, sj, _ = simjac_with_silicon()
    energy, x, cell, near = alloy()
    peer = displaced(x, cell, [2, 2, 2], 1e-3)
    yield
    # One list serves every displacement, and making the displaced positions is not timed.
    large = peer.supercell
    pairs = sj.crystal.neighbors(large.positions, large.cell, near["cutoff"] + 2e-3)
    forces = jax.jit(jax.grad(lambda x: -energy(x, large.cell, pairs, np.repeat)))
    positions = [a.positions for a in peer.supercells_with_displacements]
    assert len(positions) == 6 * len(x)

    def run():
        peer.forces = [np.asarray(forces(y)) for y in positions]
        peer.produce_force_constants(calculate_full_force_constants=False)

    seconds = best_time(run, 2)
    peer.run_qpoints([PATH[70]])
    yield dict(seconds=seconds, eigenvalues=peer.qpoints.frequencies[0] ** 2)


def measure(name):
    """A job yields once its imports and inputs are ready, and then its answers."""
    start, job = time.perf_counter(), globals()[name]()
    next(job)
    imports = time.perf_counter() - start
    figures = {key: np.asarray(value).tolist() for key, value in next(job).items()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(
        json.dumps(dict(seconds=time.perf_counter() - start, imports=imports, peak=peak) | figures)
    )


def in_a_process(name, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.crystals", name],
        cwd=Path(__file__).parent.parent,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def row(job, ours, theirs):
    for key in TOLERANCES.keys() & ours.keys():
        error = np.abs(np.subtract(ours[key], theirs[key])).max() / np.abs(theirs[key]).max()
        if not error < TOLERANCES[key]:
            raise AssertionError(f"{job}: the {key} differ by {error:.1e}.")
    times = f"{ours['seconds']:.3g} | {theirs['seconds']:.3g}"
    peaks = f"{ours['peak'] / 1e9:.2f} | {theirs['peak'] / 1e9:.2f}"
    print(f"| {job} | {times} | {theirs['seconds'] / ours['seconds']:.3g} | {peaks} |", flush=True)


def main():
    print("| Job | simjac, s | Peer, s | Times faster | simjac, GB | Peer, GB |")
    print("| --- | --: | --: | --: | --: | --: |")
    peer = in_a_process("silicon_peer")
    job = "Silicon: relax, constants, bands, Grüneisen parameters"
    row(f"{job}; with imports and compilation", in_a_process("silicon_simjac"), peer)
    with tempfile.TemporaryDirectory() as folder:
        cache = dict(
            JAX_ENABLE_COMPILATION_CACHE="true",
            JAX_COMPILATION_CACHE_DIR=folder,
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        second = [in_a_process("silicon_simjac", **cache) for _ in range(2)][1]
    row("The same, in a second process with JAX's disk cache", second, peer)
    job = "Force constants of 64 atoms in 2 × 2 × 2 cells, once compiled"
    row(job, in_a_process("alloy_simjac"), in_a_process("alloy_peer"))


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
