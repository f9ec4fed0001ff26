"""Diagnoses. Each file in `checks/` declares a kind of finding and its rule, and is found here."""

import importlib
import pkgutil

from stepgate_server.rules import checks

for _module in pkgutil.iter_modules(checks.__path__):
    importlib.import_module(f"{checks.__name__}.{_module.name}")
