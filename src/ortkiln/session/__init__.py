"""`Session`, and the buffers that it prepares."""
