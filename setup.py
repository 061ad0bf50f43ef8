"""What pyproject.toml can't say: the ready configs go into the package, from their place beside it."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["dgl_dgcnhn*"]), "dgl_dgcnhn.configs"],
    package_dir={"dgl_dgcnhn.configs": "configs"},
)
