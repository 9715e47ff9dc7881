"""Runs of small steps, which one kernel takes back and into the covariance."""
