"""simjac against its peers. `python -m benchmarks --help` lists the choices."""
