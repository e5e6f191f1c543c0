"""Hands setuptools the dependencies listed in settings.ini, and ships the notebooks as `ecoc_lit.book`."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

settings = ConfigParser()
settings.read_string(Path("settings.ini").read_text())
setup(
    packages=[*find_packages(include=["ecoc_lit*"]), "ecoc_lit.book"],
    package_dir={"ecoc_lit.book": "nbs"},
    package_data={
        "ecoc_lit": ["py.typed", "__init__.pyi"],
        "ecoc_lit.book": ["*.ipynb", "*/*.ipynb", "*/results/*.csv"],
    },
    include_package_data=False,
    install_requires=settings["requirements"]["core"].split(),
    extras_require={name: text.split() for name, text in settings["extras"].items()},
)
