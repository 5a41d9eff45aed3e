"""Runs whole models: explains, checks and times them beside ONNX Runtime's CPU provider."""

from ortkiln.session.checking import CheckReport, check
from ortkiln.session.explaining import explain

__all__ = ["CheckReport", "check", "explain"]
