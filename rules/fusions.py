"""Recognizing operators that exporters write out in parts, to differentiate each as one."""

from onnxgrad.rulekit import RuleSet

rules = RuleSet()
