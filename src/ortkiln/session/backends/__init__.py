"""What the names of back ends mean, and how each is added to a session of ONNX Runtime."""
