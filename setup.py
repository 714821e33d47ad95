"""Tells setuptools where each package lies. Everything else about the build is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

# Where git makes no symlinks, as on Windows, each link under src/forerun is a small file, so its folder is named here.
_FOLDERS = ("core", "frontends", "kernels", "plugins", "training")
_unlinked = {f"forerun.{name}": name for name in _FOLDERS if not Path("src/forerun", name).is_dir()}
setup(package_dir={"": "src", **_unlinked})
