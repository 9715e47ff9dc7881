"""Fitting a predictor to held-out data."""
