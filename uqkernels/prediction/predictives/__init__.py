"""The predictive distribution of the targets, for each likelihood. `Prediction` documents the methods."""
