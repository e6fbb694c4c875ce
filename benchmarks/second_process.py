"""Set-up with `jax_compilation_cache_dir` set: in a first process, and in a second."""

import json
import tempfile

from benchmarks.__main__ import python
from benchmarks.cases import ENERGIES, Case


def set_up(name: str, folder: str) -> float:
    settings = dict(JAX_ENABLE_COMPILATION_CACHE="true", JAX_COMPILATION_CACHE_DIR=folder)
    case = json.dumps(Case("sparse", name, "simjac"))
    worked, text = python("-m", "benchmarks.measure", case, **settings)
    if not worked:
        raise RuntimeError(text)
    return json.loads(text.splitlines()[-1])["setup"]


def main() -> None:
    for name in ENERGIES:
        with tempfile.TemporaryDirectory() as folder:
            first, second = set_up(name, folder), set_up(name, folder)
        print(f"{name:14} {first:.2f} s, then {second:.2f} s: {second / first:.2f} of the first")
