import pytest

from uqkernels.backends import int8


@pytest.fixture
def rounded(monkeypatch):
    """The kernels that were called."""
    calls = set()
    for name in "product", "backward_product", "covariance", "mix_channels":
        kernel, kind = getattr(int8, name), name.removeprefix("backward_")
        monkeypatch.setattr(int8, name, lambda *a, f=kernel, n=kind, **k: calls.add(n) or f(*a, **k))
    return calls
