"""Independent answers, from quadrature, Monte Carlo, dense algebra and `torch.func`."""
