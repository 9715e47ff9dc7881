"""The method "margin": the covariance of any number of class logits, from a few backward passes."""
