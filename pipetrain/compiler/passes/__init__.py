"""Rewrites of the step graph. Each leaves the result unchanged, to within rounding.

Every module in this folder and below it is imported here, so a new one only has to use `registry.register_pass`.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
