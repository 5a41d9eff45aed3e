"""Graphs: as ONNX Runtime hands them over, and as core operators with symbolic shapes."""
