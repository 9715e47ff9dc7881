"""Ops that take several tangents through one layer."""
