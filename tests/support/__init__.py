"""What tests share. No test file imports another."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in ("models", "truths")))
