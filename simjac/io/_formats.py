"""Which format a file has, and which of ASE's formats are safe to read."""

import re
from contextlib import suppress
from pathlib import Path

from simjac._common.extras import optional

_OWN_NAMES = {"xyz": "xyz", "extxyz": "xyz", "pdb": "pdb", "ent": "pdb", "proteindatabank": "pdb"}
_SUFFIXES = {"mmcif": "cif"}

BINARY = {"abinit-gsr", "db", "gpw", "netcdftrajectory", "traj"}
# Readers that look at the one file and nothing else. The rest run programs (CASTEP), contact
# servers, open files that this one names (Octopus, ONETEP), or come from plug-ins.
_READABLE = BINARY | set(
    """abinit-in abinit-out acemolecule-input acemolecule-out aims aims-output castep-geom castep-md
    castep-phonon cfg cif cjson cmdft cp2k-restart crystal cube dacapo-text dftb dlp-history dlp4
    dmol-arc dmol-car dmol-incoor elk eon espresso-in espresso-out gamess-us-out gamess-us-punch
    gaussian-in gaussian-out gen gpaw-out gpumd gromacs gromos json jsv lammps-data lammps-dump-text
    magres mol mustem nomad-json nwchem-in nwchem-out orca-output pdb prismatic qbox res rmc6f
    runnerdata sdf siesta-xv struct struct_out sys turbomole turbomole-gradient v-sim vasp vasp-out
    vasp-xdatcar vasp-xml wout xsd xsf xyz""".split()
)


def format_to_write(name: str, format: str | None) -> str:
    """ "xyz" or "pdb", from `format` or else the suffix of the file's name."""
    wanted = (format or Path(name).suffix[1:]).lower()
    if wanted not in _OWN_NAMES:
        raise ValueError(
            f"Cannot write {name} in the format {wanted!r}. Use the suffix .xyz, .extxyz or .pdb, "
            "or pass format='xyz' or 'pdb'. For other formats, use ase.io.write."
        )
    return _OWN_NAMES[wanted]


def format_to_read(name: str, text: str, format: str | None, scratch: Path) -> str:
    """From `format`, or the file's name, or its text."""
    formats = optional("ase.io.formats", "files")
    found = (format or Path(name).suffix[1:]).lower()
    if not format and found not in {*_OWN_NAMES, *_SUFFIXES, "cif", "traj"}:
        # ASE takes a relative path that starts with "mysql" or "postgres" for a server.
        (head := scratch / name).write_bytes(text[: formats.PEEK_BYTES].encode())
        with suppress(formats.UnknownFileTypeError):
            found = formats.filetype(str(head))
        # ASE knows no sign of a LAMMPS data file, and takes the suffix .data for RuNNer's.
        if re.search(r"(?m)\sxlo xhi\s*$", text[: formats.PEEK_BYTES]):
            found = "lammps-data"
    if found in formats.extension2format and found not in formats.ioformats:
        found = formats.extension2format[found].name
    found = (_OWN_NAMES | _SUFFIXES).get(found, found)
    if found in _READABLE:
        return found
    if found in formats.ioformats:
        raise ValueError(
            f"the format {found!r} is not read, since ASE has no reader for it that keeps to the "
            "one file and runs no program. If you trust the file, try ase.io.read"
        )
    raise ValueError(
        f"its format is not known from {found or name!r}. Pass format='xyz', 'pdb', or another of "
        "ASE's names, such as 'cif' or 'vasp'"
    )
