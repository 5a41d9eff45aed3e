"""ONNX operators, decomposed into core operators. One module for each family."""
