"""Runs each case in a process of its own, verifies its answer, and prints Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.cases import SCRIPTS, SUITES, Case

ROOT = Path(__file__).parent.parent
SECONDS_FOR_A_CASE = 600


def python(*arguments: str, **environment: str) -> tuple[bool, str]:
    """Whether the process succeeded, with its output or else the last line of its errors."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false", **environment},
            capture_output=True,
            text=True,
            timeout=SECONDS_FOR_A_CASE,
        )
    except subprocess.TimeoutExpired:
        return False, f"took more than {SECONDS_FOR_A_CASE} s"
    if done.returncode:
        return False, (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    return True, done.stdout


def run_case(case: Case) -> dict:
    worked, text = python(
        "-m", "benchmarks.measure", json.dumps(case),
        SIMJAC_CPU=case.cpu, JAX_TRACEBACK_FILTERING="off",
    )  # fmt: skip
    figures = json.loads(text.splitlines()[-1]) if worked else {"failure": text}
    print(f"{case}: {report.summary(figures)}", file=sys.stderr, flush=True)
    return {"case": case._asdict(), **figures}


def run_script(name: str) -> dict:
    print(name, file=sys.stderr, flush=True)
    worked, text = python("-c", f"from benchmarks.{name} import main; main()")
    return {"name": name, "text" if worked else "failure": text}


def parse_arguments() -> argparse.Namespace:
    cases = [case for suite in SUITES.values() for case in suite]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for option, choices in (
        ("--suite", [*SUITES, *SCRIPTS]),
        ("--workload", list(dict.fromkeys(case.workload for case in cases))),
        ("--peer", list(dict.fromkeys(case.peer for case in cases))),
    ):
        parser.add_argument(
            option, nargs="+", choices=choices, metavar="NAME", help=", ".join(choices)
        )
    parser.add_argument(
        "--output", type=Path, default=Path("output/benchmarks"), metavar="FOLDER",
        help="where results.json, tables.md and speed.png go (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument(
        "--report", action="store_true", help="run nothing, and report the folder's results.json"
    )
    arguments = parser.parse_args()
    suites = arguments.suite or [*SUITES, *SCRIPTS]
    # Without AVX-512, a case that is limited to AVX2 would run the same code again.
    targets = ["host", "avx2"] if "AVX-512" in report.machine() else ["host"]
    arguments.cases = [
        case
        for case in dict.fromkeys(case for name in suites for case in SUITES.get(name, ()))
        if case.workload in (arguments.workload or [case.workload])
        and case.peer in (arguments.peer or [case.peer])
        and case.cpu in targets
    ]
    is_narrowed = arguments.workload or arguments.peer
    arguments.scripts = [] if is_narrowed else [name for name in suites if name in SCRIPTS]
    if not arguments.cases and not arguments.scripts:
        parser.error("no case has that suite, workload and peer together")
    if arguments.report and not (arguments.output / "results.json").is_file():
        parser.error(f"{arguments.output} has no results.json; run without --report first")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    saved = arguments.output / "results.json"
    if arguments.report:
        results = json.loads(saved.read_text())
        if results.get("version") != report.VERSION:
            sys.exit(f"{saved} is not in version {report.VERSION} of the format; run again")
    else:
        arguments.output.mkdir(parents=True, exist_ok=True)
        results = {
            "version": report.VERSION,
            "machine": report.machine(),
            "cases": [run_case(case) for case in arguments.cases],
            "scripts": [run_script(name) for name in arguments.scripts],
        }
        saved.write_text(json.dumps(results, indent=1))
    tables = report.markdown(results)
    (arguments.output / "tables.md").write_text(tables, encoding="utf-8")
    report.plot(results, arguments.output / "speed.png")
    print(tables)
    return any("failure" in each for each in results["cases"] + results["scripts"])


if __name__ == "__main__":
    sys.exit(main())
