"""Ops that take means and variances through one layer."""
