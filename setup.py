"""Hands setuptools the dependencies listed in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read_string(Path("settings.ini").read_text())
setup(
    install_requires=settings["requirements"]["core"].split(),
    extras_require={name: text.split() for name, text in settings["extras"].items()},
)
