"""Times backend="cuda" and its peers on an NVIDIA GPU, and checks every answer.

Each case has a process of its own. Several set up at once, as that is most of the time, and one at
a time is timed. Those of simjac go first, and any that the time limit cuts off are marked.
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.cases import TEN_TIMES, Case

SECONDS = 0.2  # of timing, for each figure
QUEUED = 10  # calls before each wait, since a wait costs as much as a small kernel
# Forces at the sizes of the matrices would not fill a card.
HUNDRED_TIMES = {"lennard_jones": 56, "neo_hookean": 64, "rigid_bodies": 37}
DTYPES = ("float64", "float32")
# For each task: its title, the sizes of its workloads, and the peers of backend="cuda".
TASKS = {
    "sparse": ("Sparse Jacobians and Hessians", TEN_TIMES, ("xla", "vmap", "asdex")),
    "gradient": ("Forces", HUNDRED_TIMES, ("xla", "jax")),
    "product": ("Hessian-vector products", HUNDRED_TIMES, ("xla", "jax")),
}


def _jobs(case: Case, problem: Any) -> Iterator[Any]:
    import jax

    import simjac as sj
    from benchmarks import nested, peers

    is_ours = case.peer in ("cuda", "xla")
    if case.task == "sparse":
        peer = partial(peers.simjac, backend=case.peer) if is_ours else peers.PEERS[case.peer]
        yield from peer(case.workload, problem)
        return
    library: Any = SimpleNamespace(grad=partial(sj.grad, backend=case.peer)) if is_ours else jax
    function = (
        nested.product(library, problem) if case.task == "product" else library.grad(problem.f)
    )
    yield peers.Job(peers.jitted(function, problem))


def measure(case: Case, lock: Path) -> dict[str, Any]:
    import jax
    import jax.numpy as jnp
    import numpy as np

    from benchmarks.measure import TOLERANCES, best_time, build, differentiated, error_of
    from benchmarks.peers import jitted

    def timed(call: Any) -> float:
        jax.block_until_ready(call())
        with lock.open("w") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            if (alone := best_time(call, 0)) > SECONDS / QUEUED**2:
                return alone
            return best_time(lambda: deque((call() for _ in range(QUEUED)), 1)[0], SECONDS) / QUEUED

    problem = build(case)
    trials = [(timed(job.call), job) for job in _jobs(case, problem)]
    seconds, job = min(trials, key=lambda trial: trial[0])
    result = np.asarray(job.call())
    error = error_of(case, problem, job.answer(result))
    if not error <= TOLERANCES[case.dtype]:
        raise AssertionError(f"wrong answer: it differs from JAX's by {error:.1e}")
    repeats = all(np.asarray(job.call()).tobytes() == result.tobytes() for _ in range(3))
    if case.peer == "cuda" and not repeats:
        raise AssertionError("its bits differ from run to run")
    figures = dict(seconds=seconds, error=error, repeats=repeats)
    if (case.task, case.peer) == ("sparse", "cuda"):
        fill, one = jax.jit(partial(jnp.full, result.shape)), jnp.ones((), result.dtype)
        figures["fill"] = timed(lambda: fill(one))
        figures["evaluate"] = timed(jitted(differentiated(problem), problem))
    return figures


def _cell(figures: dict | None, ours: dict | None = None) -> str:
    """Milliseconds, with their ratio to ours."""
    if not figures or "failure" in figures:
        return "failed" if figures else "not run"
    text = f"{1e3 * figures['seconds']:.3g}" + ("" if figures["repeats"] else "*")
    has_ratio = ours and "seconds" in ours
    return f"{text} ({figures['seconds'] / ours['seconds']:.3g}×)" if has_ratio else text


def tables(results: dict[Case, dict]) -> str:
    found = {case[:4]: figures for case, figures in results.items()}
    lines = ["Milliseconds, and times as long as cuda. A * marks bits that differ between runs."]
    for task, (title, names, peers) in TASKS.items():
        floor = ["cuda / (evaluation + fill)"] * (task == "sparse")
        for dtype in DTYPES:
            columns = ["", "cuda", *floor, *peers]
            rows = [columns, ["---"] + ["--:"] * (len(columns) - 1)]
            for name in names:
                ours = found.get((task, name, "cuda", dtype))
                row = [name, _cell(ours), *[""] * len(floor)]
                if ours and "fill" in ours:
                    row[2] = f"{ours['seconds'] / (ours['evaluate'] + ours['fill']):.3g}"
                rows.append(row + [_cell(found.get((task, name, p, dtype)), ours) for p in peers])
            lines += ["", f"### {title}, {dtype}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    failures = [(case, own["failure"]) for case, own in results.items() if "failure" in own]
    return "\n".join([*lines, "", *(f"- {' '.join(case[:4])}: {why}" for case, why in failures)])


def _python(seconds: float, *arguments: str) -> dict[str, Any] | None:
    """The JSON that a process prints last, or its failure. None if time ran out."""
    settings = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAX_TRACEBACK_FILTERING": "off",
        # Otherwise float32 matrix products have 11 bits, and so has the reference.
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    }
    try:
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.gpu", *arguments],
            cwd=Path(__file__).parent.parent,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return None
    if done.returncode:
        return {"failure": (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def _machine() -> dict[str, str]:
    import jax

    from simjac._engine.backends import cuda

    try:
        cuda.require("cuda" if jax.default_backend() == "gpu" else None)
    except RuntimeError as error:
        sys.exit(str(error))
    return {"card": jax.devices()[0].device_kind, "jax": jax.__version__}


def _run(minutes: float, workers: int, is_small: bool, folder: Path) -> bool:
    """Whether every case of backend="cuda" was measured."""
    deadline = time.monotonic() + 60 * minutes
    machine = _python(120, "--machine") or {"failure": "The GPU did not answer."}
    if "failure" in machine:
        sys.exit(machine["failure"])
    cases = [
        Case(task, name, peer, dtype, size=None if is_small else sizes[name])
        for peer in ("cuda", "jax", "vmap", "xla", "asdex")
        for task, (_, sizes, peers) in TASKS.items()
        for dtype in DTYPES
        for name in sizes
        if peer in ("cuda", *peers)
    ]

    def run(case: Case) -> dict[str, Any] | None:
        left = deadline - time.monotonic()
        # No one case may take the time of all the rest.
        seconds = min(left, 20 * minutes)
        return _python(seconds, "--case", json.dumps(case), lock.name) if left > 0 else None

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(workers) as pool:
        results = {case: figures for case, figures in zip(cases, pool.map(run, cases)) if figures}
    text = f"## {machine['card']}, jax {machine['jax']}\n\n{tables(results)}\n"
    listed = [{"case": case._asdict(), **figures} for case, figures in results.items()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps({"version": 1, **machine, "cases": listed}))
    (folder / "tables.md").write_text(text, "utf-8")
    print(text)
    return all("seconds" in results.get(case, ()) for case in cases if case.peer == "cuda")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--minutes", type=float, default=6, help="the limit (default: 6)")
    parser.add_argument("--workers", type=int, default=min(6, max((os.cpu_count() or 1) // 2, 1)))
    parser.add_argument("--small", action="store_true", help="at the sizes used on a CPU")
    parser.add_argument("--output", type=Path, default=Path("output/gpu"), metavar="FOLDER")
    parser.add_argument("--machine", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.machine:
        print(json.dumps(_machine()))
    elif given.case:
        import jax

        case = Case(*json.loads(given.case[0]))
        jax.config.update("jax_enable_x64", case.dtype == "float64")
        print(json.dumps(measure(case, Path(given.case[1]))))
    elif not _run(given.minutes, given.workers, given.small, given.output):
        sys.exit("Some cases of backend='cuda' failed, or ran out of time.")


if __name__ == "__main__":
    main()
