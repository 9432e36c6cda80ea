"""A conformance suite for the authors of strategies. It needs pytest."""

try:
    import pytest
except ImportError as error:
    raise ImportError("dist_ckpt.testing needs pytest: pip install 'dist_ckpt[testing]'") from error

pytest.register_assert_rewrite(f"{__name__}.conformance")

from .conformance import StrategyConformance  # noqa: E402

__all__ = ["StrategyConformance"]
