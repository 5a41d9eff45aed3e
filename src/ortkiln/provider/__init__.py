"""The execution provider: ONNX Runtime's callbacks. Only this package holds pointers into ONNX Runtime."""
