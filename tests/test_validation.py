import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simjac as sj
from simjac.energies import TIP4P_MASSES, TIP4P_POINTS, tip4p
from validation import Derivative, Sweep, Value, case, load, report
from validation import __main__ as command
from validation.cases import physics
from validation.checks import discover
from validation.measure import run

CASES = discover()
X = np.array([1.0, 2.0])


def cube(x):
    return jnp.sum(x**3)


def not_a_number(x):
    return jnp.sum(jnp.sqrt(-x))


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    failed = [report.line(row) for row in run(CASES[name]) if not row.passed]
    assert not failed, "\n".join(failed)


def test_every_collected_record_is_a_case():
    assert {record["id"] for record in load("derivatives")} <= set(CASES)


@pytest.mark.parametrize(
    ("check", "passes"),
    [
        (Derivative(cube, X, 3 * X**2, value=9.0), True),
        (Derivative(cube, X, 3 * X**2, value=9.1), False),
        (Derivative(cube, X, 3 * X**2 + 1e-6), False),
        (Derivative(cube, X, 6 * X**2, direction=X), True),
        (Derivative(cube, X, 3 * X**2, plain=not_a_number), True),
        (Derivative(cube, X, 3 * X**2, plain=cube), True),
        (Derivative(cube, X, None), False),
        (Derivative(not_a_number, X, None), True),
        (Derivative(not_a_number, X, X), False),
        (Derivative(not_a_number, X, X, may_refuse=True), True),
        (Derivative(cube, X, X, may_refuse=True), False),
        (Sweep(cube, cube, lambda gap: X + gap), True),
        (Sweep(cube, lambda x: cube(x) + 1e-6 * x[0], lambda gap: X + gap), False),
        (Sweep(not_a_number, not_a_number, lambda gap: X + gap), False),
        (Value(X, X + 1e-3, atol=2e-3), True),
        (Value(X, X + 1e-3), False),
        (Value(np.nan, 1.0), False),
        (Value(X[:1], [1.0, 1.0]), False),
        ({}, False),
        (None, False),
    ],
)
def test_verdicts(check, passes):
    (row,) = run(case(lambda: check))
    assert row.passed is passes


def test_a_regression_exits_with_one_and_the_rest_still_run(monkeypatch, tmp_path, capsys):
    @case
    def broken():
        raise RuntimeError("no such molecule")

    @case
    def fine():
        return {"first": Value(1.0, 1.0), "second": Value(2.0, 2.0)}

    monkeypatch.setattr(command, "discover", lambda: {"broken": broken, "fine": fine})
    assert command.main(["--output", str(tmp_path)]) == 1
    assert "no such molecule" in capsys.readouterr().out
    checks = json.loads((tmp_path / "results.json").read_text())["checks"]
    verdicts = {check["name"]: check["passed"] for check in checks}
    assert verdicts == {"broken": False, "fine/first": True, "fine/second": True}


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit) as stopped:
        command.main(["no-such-case"])
    assert stopped.value.code == 2
    assert "--list" in capsys.readouterr().err


def test_the_command_prints_a_table_and_writes_json_and_a_plot(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "validation", "sqrtm-identity", "--output", str(tmp_path)],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok   sqrtm-identity" in done.stdout
    document = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert document["version"] == 1
    assert {"plain", "simjac", "engine", "differences"} <= set(document["checks"][0]["outcomes"])
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_an_integrator_that_drifts_fails_the_drift_check():
    """A trace of friction, which over the whole run loses less than the energy fluctuates."""

    def path(damping):
        def stretch(state, _):
            body, p, spin = state
            arguments = tip4p, body, TIP4P_POINTS, TIP4P_MASSES, p, spin, 0.01, 20
            run = sj.simulate.nve(*arguments, record_every=20)
            slower = run.body, (1 - damping) * run.momentum, (1 - damping) * run.angular_momentum
            return slower, jax.tree.map(lambda a: a[0], run.trajectory)

        return jax.lax.scan(stretch, physics.warm_dimer(), length=500)[1]

    exact, damped = map(jax.jit(path), (0.0, 5e-8))
    assert abs(damped.energy[-100:].mean() - damped.energy[:100].mean()) < damped.energy.std()
    kept, lost = (physics.no_drift(run, 0.01) for run in (exact, damped))
    assert kept.computed < kept.atol < lost.computed / 2
