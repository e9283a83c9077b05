"""The one thing that pyproject.toml cannot say: find the code, and also ship conf/ and recipes/ inside the package."""

from setuptools import find_packages, setup

DATA = {"pipetrain.conf": "conf", "pipetrain.recipes": "recipes"}

setup(
    packages=[*find_packages(include=["pipetrain", "pipetrain.*"]), *DATA],
    package_dir=DATA,
    package_data={"": ["**/*"]},
    exclude_package_data={"": ["*.pyc", "**/*.pyc"]},
    include_package_data=False,
)
