"""Rigid bodies: their sites, inertia, principal frames, fits, forces and torques."""

from simjac.rigid._body import RigidBody
from simjac.rigid._frames import fit, principal_frame
from simjac.rigid._inertia import moment_of_inertia
from simjac.rigid._mechanics import force_and_torque, transform

__all__ = [
    "RigidBody",
    "fit",
    "force_and_torque",
    "moment_of_inertia",
    "principal_frame",
    "transform",
]
