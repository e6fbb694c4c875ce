"""The table, the JSON file and the plot."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from validation.measure import Outcome, Row

FORMAT_VERSION = 1
_FLOOR = 1e-16  # of the errors in a plot
_COLUMNS = {
    "differences": "differences",
    "plain": "plain JAX",
    "simjac": "simjac",
    "engine": "simjac, engine",
}


def _line(verdict: str, name: str, truth: str, cells: Any) -> str:
    return (f"{verdict:<5}{name:<38} {truth:>13}  " + "".join(f"{c:<23}" for c in cells)).rstrip()


def header() -> str:
    titles = _line("", "case", "true value", (f"{title:>14}" for title in _COLUMNS.values()))
    return (
        "Derivatives are shown along one direction, with the relative error of the worst entry.\n"
        f"An asterisk marks a finite wrong answer.\n\n{titles}"
    )


def _cell(outcome: Outcome | None) -> str:
    if outcome is None or outcome.status in ("nan", "error", "jumps"):
        return f"{'-' if outcome is None else outcome.status:>14}"
    error = "" if math.isnan(outcome.error) else f" {outcome.error:.0e}"
    return f"{outcome.shown:>14.7g}{error}{'*' if outcome.status == 'wrong' else ''}"


def line(row: Row) -> str:
    truth = "none" if row.truth is None else f"{row.truth:.7g}"
    cells = (_cell(row.outcomes.get(key)) for key in _COLUMNS)
    notes = [f"     {key}: {o.message}" for key, o in row.outcomes.items() if o.message]
    text = _line("ok" if row.passed else "FAIL", row.name, truth, cells)
    return "\n".join([text, *([] if row.passed else notes)])


def summary(rows: list[Row]) -> str:
    plain = [row.outcomes["plain"].status for row in rows if "plain" in row.outcomes]
    text = f"\n{sum(row.passed for row in rows)} of {len(rows)} checks pass."
    if plain:
        text += (
            f" Of the {len(plain)} also written in plain JAX {jax.__version__}, it gets "
            f"{plain.count('right')} right and gives {plain.count('wrong')} finite wrong answers."
        )
    return text


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(rows: list[Row], path: Path) -> None:
    only_plotted = "gaps", "gap_errors"
    records = [{k: v for k, v in asdict(row).items() if k not in only_plotted} for row in rows]
    document = {
        "version": FORMAT_VERSION,
        "jax": jax.__version__,
        "passed": all(row.passed for row in rows),
        "checks": _strict(records),
    }
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def _panels(rows: list[Row], most: int) -> tuple[Any, list[Any]]:
    """A figure with a titled panel for each row, and at most so many side by side."""
    from matplotlib.figure import Figure

    width = min(len(rows), most)
    height = math.ceil(len(rows) / width)
    figure = Figure(figsize=(max(2.6 * width, 5), 2 * height + 0.9), layout="constrained")
    panels = figure.subplots(height, width, squeeze=False, sharey=True).ravel()
    for panel, row in zip(panels, rows):
        panel.set(xscale="log", yscale="log", ylim=(_FLOOR / 10, 1e3))
        panel.set_title(row.name, size=8, parse_math=False)
        panel.minorticks_off()
        panel.tick_params(labelsize=7)
    for panel in panels[len(rows) :]:
        panel.remove()
    figure.supylabel("relative error", size=9)
    return figure, list(panels[: len(rows)])


def plot_gaps(rows: list[Row], path: Path) -> None:
    """One panel for each sweep: the errors of JAX and of the engine, against the gap."""
    (figure, panels), handles, top = _panels(rows, 5), {}, 1e2
    for panel, row in zip(panels, rows):
        gaps = np.maximum(row.gaps, _FLOOR / 10)
        panel.set_xticks(10.0 ** np.arange(-16, 0, 4))
        for key, label, colour in (("plain", "JAX", "C3"), ("engine", "simjac", "C0")):
            errors = np.clip(row.gap_errors[key], _FLOOR, top)
            (handles[label],) = panel.plot(gaps, errors, ".-", color=colour)
            if len(lost := gaps[np.isnan(errors)]):
                (handles[f"{label}: NaN"],) = panel.plot(lost, [top] * len(lost), "x", c=colour)
    figure.supxlabel("gap between eigenvalues (the first point is at 0)", size=9)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=80)


def plot(rows: list[Row], path: Path) -> None:
    """One panel for each derivative: the error of differences against their step."""
    (figure, panels), handles = _panels(rows, 6), {}
    for panel, row in zip(panels, rows):
        errors = [max(error, _FLOOR) for error in row.step_errors]
        (handles["differences"],) = panel.plot(row.steps, errors, ".-", color="0.4")
        for key, colour, style in (("plain", "C3", "--"), ("simjac", "C0", "-")):
            outcome = row.outcomes.get(key)
            if outcome is not None and math.isfinite(outcome.error):
                level = min(max(outcome.error, _FLOOR), 1e2)
                handles[_COLUMNS[key]] = panel.axhline(level, color=colour, linestyle=style)
            elif outcome is not None:
                place = 0.87 if key == "plain" else 0.75
                note = f"{_COLUMNS[key]}: {outcome.status}"
                panel.text(0.04, place, note, color=colour, size=8, transform=panel.transAxes)
    figure.supxlabel("step, relative to the largest input", size=9)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=80)
