"""Minima, modes, free energies and trajectories, against values found without autodiff."""

import jax
import jax.numpy as jnp
import numpy as np

import simjac as sj
from simjac.energies import TIP4P_MASSES, TIP4P_POINTS, TIP4P_WAVENUMBER, lennard_jones, tip4p
from validation import Value, case, load

PHYSICS = load("physics")
LJ13 = PHYSICS["lennard_jones"]["LJ13"]


def within(computed, expected, tolerance):
    return Value(computed, expected, rtol=0, atol=tolerance)


def perturbed(values):
    return np.array(values) + np.random.default_rng(0).normal(0, 0.05, np.shape(values))


def distances(sites):
    flat = np.reshape(sites, (-1, 3))
    return np.linalg.norm(flat[:, None] - flat, axis=-1)


@case
def tip4p_model():
    """The geometry, inertia and units of the TIP4P molecule."""
    given = PHYSICS["tip4p"]
    inertia = sj.rigid.moment_of_inertia(TIP4P_POINTS, TIP4P_MASSES)
    return {
        "sites": within(TIP4P_POINTS, given["body_sites"], 1e-12),
        "masses": within(TIP4P_MASSES, given["site_masses"], 0),
        "moments": within(inertia, np.diag(given["body_moments_xyz"]), 1e-12),
        "wavenumber": within(TIP4P_WAVENUMBER, given["sqrt_eigenvalue_to_cm1"], 1e-10),
    }


def water(size):
    given = PHYSICS["tip4p"]["clusters"][str(size)]
    tolerance = PHYSICS["tip4p"]["suggested_tolerance"]
    start = sj.rigid.RigidBody(perturbed(given["centres"]), perturbed(given["quaternions_wxyz"]))
    body = sj.simulate.minimize(tip4p, start)
    modes = sj.simulate.normal_modes(tip4p, body, TIP4P_MASSES, TIP4P_POINTS)
    energy, wavenumbers = jax.jit(tip4p)(body), modes.frequencies * TIP4P_WAVENUMBER
    sites = sj.rigid.transform(body, TIP4P_POINTS)
    return {
        "energy": within(energy, given["energy"], tolerance["energy_abs"]),
        "published": within(energy, given["published_energy"], tolerance["published_energy_abs"]),
        "distances": within(distances(sites), distances(given["sites"]), 1e-9),
        "zero-modes": within(modes.n_zero, given["zero_modes"], 0),
        "frequencies": within(wavenumbers, given["frequencies_cm1"], tolerance["frequency_abs"]),
    }


@case
def water_dimer():
    """The TIP4P dimer from a perturbed start: kJ/mol, Å and cm⁻¹."""
    return water(2)


@case
def water_tetramer():
    """The TIP4P tetramer, which has repeated frequencies, from a perturbed start."""
    return water(4)


@case
def water_hexamer():
    """The TIP4P cage hexamer from a perturbed start."""
    return water(6)


@case
def lj13_modes():
    """The 13-atom Lennard-Jones icosahedron from a perturbed start."""
    tolerance = PHYSICS["lennard_jones"]["suggested_tolerance"]
    x = sj.simulate.minimize(lennard_jones, perturbed(LJ13["coordinates"]))
    modes = sj.simulate.normal_modes(lennard_jones, x, 1.0)
    energy, w, close = jax.jit(lennard_jones)(x), modes.eigenvalues, tolerance["eigenvalue_abs"]
    distinct, multiplicity = zip(*LJ13["distinct_nonzero_with_multiplicity"])
    return {
        "energy": within(energy, LJ13["energy"], tolerance["energy_abs"]),
        "published": within(energy, LJ13["published_energy"], tolerance["published_energy_abs"]),
        "distances": within(distances(x), distances(LJ13["coordinates"]), 1e-10),
        "zero-modes": within(modes.n_zero, LJ13["zero_modes"], 0),
        "eigenvalues": within(w, LJ13["hessian_eigenvalues"][6:], close),
        "multiplicities": within(w, np.repeat(distinct, multiplicity), close),
        "sum-of-logs": within(np.log(w).sum(), LJ13["sum_log_nonzero_eigenvalues"], close),
    }


@case
def lj13_free_energy():
    """LJ13's free energy by ε, σ, and one atom's ε, σ and mass, with the geometry relaxing."""
    given = PHYSICS["lj13_free_energy"]
    truth, tolerance = given["classical"], given["suggested_tolerance"]
    with_atom = lambda factor: jnp.ones((13, 13)).at[1].set(factor).at[:, 1].set(factor)

    def free_energy(p):
        energy = lambda x: lennard_jones(x, p[0] * with_atom(p[2]), p[1] * with_atom(p[3]))
        x = sj.simulate.minimize(energy, perturbed(LJ13["coordinates"]))
        masses = jnp.ones(13).at[1].set(p[4])
        return sj.simulate.harmonic_free_energy(energy, x, masses, given["kT"], hbar=truth["hbar"])

    def with_gradient(p):
        value, gradient = jax.value_and_grad(free_energy)(p)
        return gradient, (value, gradient)

    at = jnp.array(given["at"])
    hessian, (value, gradient) = jax.jit(jax.jacfwd(with_gradient, has_aux=True))(at)
    return {
        "value": within(value, truth["value"], 1e-9),
        "gradient": within(gradient, truth["gradient"], tolerance["gradient_abs"]),
        "hessian": within(np.diag(hessian), truth["hessian_diagonal"], tolerance["hessian_abs"]),
    }


@case
def driven_top():
    """A charged top in a field: a corner's final height, and its derivative by the shape."""
    given = PHYSICS["driven_top"]
    charges, field, direction = (np.array(given[k]) for k in ("charges", "field", "direction"))
    start = sj.rigid.RigidBody(np.zeros((1, 3)), np.array([[1.0, 0, 0, 0]]))

    def height(h, points, dt, steps):
        points = points + h * direction
        energy = lambda body: -charges @ sj.rigid.transform(body, points)[0] @ field
        run = sj.simulate.nve(energy, start, points, 1.0, 0.0, [given["L0_lab"]], dt, steps)
        return sj.rigid.transform(run.body, points)[0, 0, 2]

    @jax.jit
    @jax.value_and_grad
    def compliance(h, points):
        return jnp.trace(jnp.linalg.inv(sj.rigid.moment_of_inertia(points + h * direction)))

    differentiate = jax.jit(jax.value_and_grad(height), static_argnums=3)
    checks = {}
    for name, top in given["cases"].items():
        points, truth = np.array(top["points"]), [top["loss"], top["dloss"]]
        coarse, fine = (differentiate(0.0, points, given["T"] / n, n) for n in (200, 20_000))
        traces = [top["trace_inverse_inertia"], top["dtrace_inverse_inertia"]]
        moments = sj.linalg.eigvalsh(sj.rigid.moment_of_inertia(points))
        checks[name] = within(coarse, truth, 1e-5)
        checks[f"{name}-converged"] = within(fine, truth, 1e-9)
        checks[f"{name}-moments"] = within(moments, top["principal_moments"], 1e-12)
        checks[f"{name}-inverse-inertia"] = within(compliance(0.0, points), traces, 1e-12)
    return checks


def warm_dimer():
    given = PHYSICS["tip4p"]["clusters"]["2"]
    start = sj.rigid.RigidBody(np.array(given["centres"]), np.array(given["quaternions_wxyz"]))
    p, spin = np.random.default_rng(0).normal(size=(2, 2, 3)) * np.array([3, 0.8])[:, None, None]
    return start, p, spin


@jax.jit
@jax.vmap
def shadow_term(body, momentum, spin):
    """H₂ of the dimer, where the integrator conserves H + dt² H₂ but for terms in dt⁴.

    Kicks round a free drift give V''/12 - (F M⁻¹ F + τ I⁻¹ τ)/24, with V'' along the drift. The
    rotor's step adds -α I α/24, where α is the free body's angular acceleration.
    """
    mass, turn = TIP4P_MASSES.sum(), sj.quaternion.to_matrix(body.orientation)
    inertia = turn @ np.diag(PHYSICS["tip4p"]["body_moments_xyz"]) @ turn.mT
    per_inertia = lambda v: jnp.linalg.solve(inertia, v[..., None])[..., 0]
    omega = per_inertia(spin)
    alpha = per_inertia(jnp.cross(spin, omega))

    def moved(shift, rotation):
        q = sj.quaternion.multiply(sj.quaternion.exp(rotation), body.orientation)
        return tip4p(sj.rigid.RigidBody(body.center + shift, q))

    drifting = lambda t: moved(t * momentum / mass, t * omega + t * t / 2 * alpha)
    force, torque = jax.grad(moved, (0, 1))(0 * spin, 0 * spin)
    kicks = jnp.sum(force**2) / mass + jnp.sum(torque * per_inertia(torque))
    rotor = jnp.sum(alpha * jnp.cross(spin, omega))
    return jax.jacfwd(jax.jacfwd(drifting))(0.0) / 12 - (kicks + rotor) / 24


def no_drift(path, dt):
    """The energy's error is of order (ω dt)², and the next term is (ω dt)² times smaller again."""
    fastest = max(PHYSICS["tip4p"]["clusters"]["2"]["frequencies_cm1"]) / TIP4P_WAVENUMBER
    correction = dt**2 * shadow_term(path.body, path.momentum, path.angular_momentum)
    return within(np.ptp(path.energy + correction) / np.ptp(correction), 0, (fastest * dt) ** 2)


@case
def energy_conservation():
    """A warm water dimer over 10⁵ steps of 1 fs keeps the integrator's shadow energy."""
    start, p, spin = warm_dimer()

    def path(dt):  # the unit of time is 0.1 ps
        arguments = tip4p, start, TIP4P_POINTS, TIP4P_MASSES, p, spin, dt, 100_000
        return sj.simulate.nve(*arguments, record_every=10).trajectory

    run = path(0.01)
    coarse, fine = np.asarray(run.energy), np.asarray(path(0.005).energy)
    # The motion is chaotic, so the two runs are the same trajectory only at first: for 1 ps here.
    errors = [np.std(e - e[0]) for e in (coarse[:101], fine[:201:2])]
    return {
        "no-drift": no_drift(run, 0.01),
        "largest-error": within(np.abs(coarse / coarse[0] - 1).max(), 0, 1e-4),
        "order": within(np.log2(errors[0] / errors[1]), 2, 0.05),
    }
