"""Gaussian moments of layers, and draws of latents."""
