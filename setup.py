"""What pyproject.toml can't say: the ready configs and the launch scripts go into the package, from beside it."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["dgl_dgcnhn*"]), "dgl_dgcnhn.configs", "dgl_dgcnhn.launch"],
    package_dir={"dgl_dgcnhn.configs": "configs", "dgl_dgcnhn.launch": "launch"},
)
