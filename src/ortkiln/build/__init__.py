"""Builds many models: rules declare steps, and `run` does those whose inputs have changed."""

from ortkiln.build.engine import run
from ortkiln.build.many import compile_many
from ortkiln.build.report import BuildReport, StepResult
from ortkiln.build.rules import check, compile, convert_test_case, fetch, rule
from ortkiln.build.steps import Step

__all__ = [
    "BuildReport",
    "Step",
    "StepResult",
    "check",
    "compile",
    "compile_many",
    "convert_test_case",
    "fetch",
    "rule",
    "run",
]
