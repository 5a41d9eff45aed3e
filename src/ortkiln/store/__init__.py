"""Saves and reads compiled partitions."""
