"""Forces and sparse Hessians of an ensemble of clusters, shared among processes, on native kernels.

With no arguments it starts two processes on this machine, which meet on the loopback address. On
several machines, run it once on each, with the address of the first:

    python ensemble.py --coordinator HOST:PORT --processes N --rank I
"""

import argparse
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import simjac as sj

jax.config.update("jax_enable_x64", True)

MEMBERS_PER_DEVICE = 4
LATTICE = 1.1 * np.indices((3, 3, 3)).reshape(3, -1).T
FIRST, SECOND = np.nonzero(np.triu(np.linalg.norm(LATTICE[:, None] - LATTICE, axis=-1) < 1.6, 1))


def energy(x):
    s6 = jnp.sum((x[FIRST] - x[SECOND]) ** 2, axis=-1) ** -3
    return jnp.sum(4 * s6 * (s6 - 1))


def on_each_device(members):
    gradients = jax.vmap(sj.grad(energy, backend="native"))(members)
    hessian = sj.hessian(energy, sparse=True, backend="native")
    entries = jax.vmap(lambda x: hessian(x).data)(members)  # the members share one pattern
    return -gradients, entries, jax.lax.pmean(entries.mean(axis=0), "ensemble")


def work(coordinator, processes, rank):
    jax.distributed.initialize(
        coordinator,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,  # and not on every interface
    )
    mesh, split = Mesh(jax.devices("cpu"), ("ensemble",)), PartitionSpec("ensemble")
    shape = (MEMBERS_PER_DEVICE * mesh.size, *LATTICE.shape)
    ensemble = LATTICE + np.random.default_rng(0).uniform(-0.05, 0.05, shape)
    members = jax.make_array_from_callback(shape, NamedSharding(mesh, split), ensemble.__getitem__)
    shared = jax.shard_map(
        on_each_device, mesh=mesh, in_specs=split, out_specs=(split, split, PartitionSpec())
    )
    forces, entries, mean = jax.jit(shared)(members)

    # Each process checks its own members, and the mean of all, against plain JAX.
    rows, columns = np.asarray(sj.hessian(energy, sparse=True)(LATTICE).indices).T
    dense = np.asarray(jax.jit(jax.vmap(jax.hessian(energy)))(ensemble))
    expected = dense.reshape(len(ensemble), LATTICE.size, LATTICE.size)[:, rows, columns]
    pulls = -np.asarray(jax.jit(jax.vmap(jax.grad(energy)))(ensemble))
    error = max(
        np.abs(shard.data - truth[shard.index]).max()
        for found, truth in [(forces, pulls), (entries, expected), (mean, expected.mean(axis=0))]
        for shard in found.addressable_shards
    )
    own = sum(len(shard.data) for shard in forces.addressable_shards)
    print(f"process {rank}: {own} of {len(ensemble)} members, difference from JAX {error:.1e}")
    jax.distributed.shutdown()


def launch(processes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--coordinator={coordinator}", f"--processes={processes}"]
    workers = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(processes)]
    try:
        return int(any(worker.wait(timeout=600) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--coordinator", metavar="HOST:PORT")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rank", type=int, default=0)
    options = parser.parse_args()
    if not 0 <= options.rank < options.processes:
        parser.error("--rank counts from 0 and must be less than --processes")
    if options.coordinator is None:
        sys.exit(launch(options.processes))
    work(options.coordinator, options.processes, options.rank)
