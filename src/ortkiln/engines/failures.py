"""Tells apart the reasons for which a back end does not load a model."""

from __future__ import annotations

from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from ortkiln.engines.placement import describe_declined
from ortkiln.engines.runner import one_line
from ortkiln.errors import CompileError, Error, ModelError
from ortkiln.plans import FailedCompilation, Plan
from ortkiln.provider.request import SessionReport


class ExplainedFailure(CompileError):
    """The back end names the cause, so the model is not to be blamed for what the CPU provider says of it."""


class UnsupportedModel(ExplainedFailure):
    """The back end declines nodes that it would have to take."""


def failure_to_load(error: Exception, report: SessionReport) -> CompileError:
    """For what ONNX Runtime raised."""
    message = one_line(error)
    if isinstance(error, ort_errors.NotImplemented):
        stranded = Plan(declined=[node for node in report.plan.declined if f" {node.op_type}(" in message])
        if stranded.declined:
            return declining(stranded, f"the CPU provider lacks a kernel ({message}), and it declines")
    return ExplainedFailure(message) if report.error else CompileError(message)


def declining(plan: Plan, lead: str) -> CompileError:
    may_pass = any(isinstance(node, FailedCompilation) for node in plan.declined)
    return (ExplainedFailure if may_pass else UnsupportedModel)(f"{lead} {describe_declined(plan)}")


def follows_from_model(error: Error) -> bool:
    """Whether another attempt would fail in the same way, whatever time, memory and disk space it had."""
    lacks_resource = isinstance(error.__cause__, MemoryError | OSError | ort_errors.RuntimeException)
    return isinstance(error, UnsupportedModel | ModelError) and not lacks_resource
