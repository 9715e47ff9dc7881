"""Choosing which inputs to label."""
