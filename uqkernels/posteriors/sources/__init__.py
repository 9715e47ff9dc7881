"""Variances that training has left behind: in an optimizer, in layers, or in snapshots."""
