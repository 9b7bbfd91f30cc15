"""The table of operator cases. Each module here lists one family's in `CASES`."""

import importlib
import pkgutil


def all_cases():
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return [case for module in modules for case in getattr(module, "CASES", ())]
