"""Compile the modules that Ringyard and pip load, for the stand-in base image. scripts/build-guest.sh runs this.

Under emulation, compiling every dependency would take most of the image's build. Python uses one of these files only if
the source that it finds has the same hash.
"""

import importlib
import pkgutil
import py_compile
import sys

PACKAGES = ("ring", "scheduler", "coordinator", "ringyard.cli", "ringyard.server")

if __name__ == "__main__":
    importlib.import_module("pip._internal.commands.install")
    for package in PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            if "tests" not in module.name.split("."):
                importlib.import_module(module.name)
    for loaded in list(sys.modules.values()):
        if (source := getattr(loaded, "__file__", None) or "").endswith(".py"):
            py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
