import pytest

from dist_ckpt.testing import StrategyConformance


class TestFsspecOnS3(StrategyConformance):
    strategy = "fsspec"

    @pytest.fixture
    def location(self, s3):
        return s3.url()

    @pytest.fixture
    def storage_options(self, s3):
        return s3.options
