"""Prints the lowest versions that the installed package's metadata allows, as pip's requirements."""

from importlib.metadata import requires

from packaging.requirements import Requirement

for requirement in map(Requirement, requires("dgl-dgcnhn") or ()):
    # torch's lowest version comes only as a CUDA build, of several gigabytes.
    if requirement.marker is None and requirement.name != "torch":
        (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        print(f"{requirement.name}=={floor}")
