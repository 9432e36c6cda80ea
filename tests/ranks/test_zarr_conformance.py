import pytest

from dist_ckpt.strategies.zarr import ZarrSaveShardedStrategy
from dist_ckpt.testing import StrategyConformance


class TestZarr(StrategyConformance):
    strategy = "zarr"


class TestCompressedInSmallChunks(StrategyConformance):
    strategy = ZarrSaveShardedStrategy(zstd_level=1, chunk_bytes=20_000)
    # It starts two more interpreters, and test_zarr.py has compression on several ranks.
    test_several_ranks_store_each_byte_once = None


class TestZarrOnS3(StrategyConformance):
    strategy = "zarr"

    @pytest.fixture
    def location(self, s3):
        return s3.url()

    @pytest.fixture
    def storage_options(self, s3):
        return s3.options
