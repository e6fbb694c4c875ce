"""Energy, forces, torques and Hessian of the TIP4P water hexamer, on native kernels.

Units are angstrom and kJ/mol. The geometry is the cage, the global minimum.
"""

import jax
import jax.numpy as jnp
import numpy as np

import simjac as sj

jax.config.update("jax_enable_x64", True)

PUBLISHED_ENERGY = -197.78053  # Cambridge Cluster Database
CENTERS = np.array(
    [
        [-1.3810620911, -1.0689559072, 0.7198213064],
        [0.3849758568, -2.6053724418, -0.7636456318],
        [-1.1121705731, 0.9668461533, -0.9930190706],
        [0.9913756973, 0.2637922659, 1.3502423422],
        [1.4275073651, -0.1615514108, -1.3841025655],
        [-0.3106262550, 2.6052413407, 1.0707036193],
    ]
)
ORIENTATIONS = np.array(
    [
        [0.0489887140, 0.5804612271, -0.5024297776, -0.6389281559],
        [0.9089670521, 0.1238792097, -0.2517844513, 0.3082814131],
        [0.4196520382, -0.6088452898, 0.0693836218, -0.6696159295],
        [0.3537340221, 0.8116380046, -0.4645354917, -0.0179657471],
        [0.3838674921, 0.8514044866, -0.2213612398, 0.2806338365],
        [0.8906347218, 0.0382239586, 0.4465951442, 0.0765604243],
    ]
)

# The sites O, H, H and M, about the centre of mass.
across, along = 0.9572 * np.sin(np.radians(104.52 / 2)), 0.9572 * np.cos(np.radians(104.52 / 2))
POINTS = np.array([[0, 0, 0], [0, across, along], [0, -across, along], [0, 0, 0.15]])
POINTS -= np.average(POINTS, axis=0, weights=[15.9994, 1.008, 1.008, 0])
CHARGES = np.array([0, 0.52, 0.52, -1.04])


def energy(body):
    sites = sj.rigid.transform(body, POINTS)
    i, j = np.triu_indices(len(sites), 1)
    r = jnp.linalg.norm(sites[i, :, None] - sites[j, None, :], axis=-1)
    coulomb = 1389.354848 * jnp.sum(np.outer(CHARGES, CHARGES) / r)
    oxygens = r[:, 0, 0]
    return coulomb + jnp.sum(2510400.0 / oxygens**12 - 2552.24 / oxygens**6)


def energy_after(step, body):
    """The energy after a shift and a turn of each molecule: its six true degrees of freedom."""
    turned = sj.quaternion.multiply(sj.quaternion.exp(step[:, 3:]), body.orientation)
    return energy(sj.rigid.RigidBody(body.center + step[:, :3], turned))


def main():
    np.set_printoptions(precision=4, suppress=True, linewidth=100)
    body = sj.rigid.RigidBody(CENTERS, sj.quaternion.normalize(ORIENTATIONS))
    value, _ = sj.value_and_grad(energy)(body)
    print("TIP4P water hexamer")
    print(f"energy: {value:.5f} kJ/mol (published: {PUBLISHED_ENERGY})")

    force, torque = sj.rigid.force_and_torque(energy, body)
    print("forces (kJ/mol/A) and torques (kJ/mol), which vanish at a minimum:")
    for row in np.hstack([force, torque]):
        print(*(f"{x:10.1e}" for x in row))

    pulled = body._replace(center=CENTERS * 1.02)
    force, torque = sj.rigid.force_and_torque(energy, pulled)
    print("the same with the cluster stretched by 2%:", np.hstack([force, torque]), sep="\n")

    hessian = sj.hessian(energy_after)(np.zeros((6, 6)), body).reshape(36, 36)
    print("Hessian in shifts and turns, 36 x 36; the first molecule's block:")
    print(np.asarray(hessian[:6, :6]))
    print("its eigenvalues, six of them zero:", np.linalg.eigvalsh(hessian), sep="\n")


if __name__ == "__main__":
    main()
