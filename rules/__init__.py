"""The standard gradient rules, one family to a module. They load as any other rule pack does."""

import importlib
import pkgutil

from onnxgrad.rulekit import RuleSet

_MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]

RULES = RuleSet().include(*(module.rules for module in _MODULES if hasattr(module, "rules")))
