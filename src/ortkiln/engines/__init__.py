"""Opens sessions of ONNX Runtime on any back end, ours or a vendor's."""
