"""Ships the top-level configs/ folder as ponder/configs. Metadata: pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["ponder", "ponder.*"]), "ponder.configs"],
    package_dir={"ponder.configs": "configs"},
    package_data={"ponder": ["py.typed"], "ponder.viz": ["viewer.*"], "ponder.configs": ["*.gin"]},
)
