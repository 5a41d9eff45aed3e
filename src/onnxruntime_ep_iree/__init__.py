"""Stands in for the package onnxruntime-ep-iree, so that programs written for it run on ortkiln unchanged."""

from ortkiln import get_ep_name, get_ep_names, get_library_path

__all__ = ["get_ep_name", "get_ep_names", "get_library_path"]
