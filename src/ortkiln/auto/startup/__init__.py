"""`ortkiln exec` puts this folder on PYTHONPATH. Any Python may run its files, so they need nothing of ortkiln."""
