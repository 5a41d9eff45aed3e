"""The web page of `ortkiln report`."""
