"""What pyproject.toml cannot say: find the packages, and carry two outer folders inside one of them."""

from setuptools import find_packages, setup

CARRIED = {f"qat_plugin.experiments.{folder}": folder for folder in ("configs", "recipes")}

setup(
    packages=[*find_packages(include=["qat_plugin*"]), *CARRIED],
    package_dir={"qat_plugin": "qat_plugin", **CARRIED},
)
