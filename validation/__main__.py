"""Runs the validation suite. Exits with 1 if any check fails."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import jax

from validation import report
from validation.checks import discover
from validation.measure import run


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose name has one of these")
    parser.add_argument("--list", action="store_true", help="describe the cases, and run none")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("output/validation"),
        help="the folder for results.json and the pictures (default: %(default)s)",
    )
    options = parser.parse_args(arguments)

    jax.config.update("jax_enable_x64", True)
    known = discover()
    for part in options.names:
        if not any(part in name for name in known):
            parser.error(f"no case has '{part}' in its name; --list shows them all")
    cases = [c for c in known.values() if any(part in c.name for part in options.names or [""])]
    if options.list:
        print("\n".join(f"{case.name}: {case.description}" for case in cases))
        return 0
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.output}: {error.strerror}")

    print(report.header())
    rows = []
    for case in cases:
        for row in run(case):
            print(report.line(row), flush=True)
            rows.append(row)
    print(report.summary(rows))

    report.write_json(rows, options.output / "results.json")
    print(f"Wrote {options.output / 'results.json'}")
    for name, plot, shown in [
        ("errors.png", report.plot, [row for row in rows if row.steps]),
        ("gaps.png", report.plot_gaps, [row for row in rows if row.gaps]),
    ]:
        if shown and find_spec("matplotlib") is None:
            print(f"{name} needs matplotlib: pip install 'simjac[plot]'")
        elif shown:
            plot(shown, options.output / name)
            print(f"Wrote {options.output / name}")
    return 0 if all(row.passed for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
