from dist_ckpt.strategies.zarr import ZarrSaveShardedStrategy
from dist_ckpt.testing import StrategyConformance


class TestZarr(StrategyConformance):
    strategy = "zarr"


class TestCompressedInSmallChunks(StrategyConformance):
    strategy = ZarrSaveShardedStrategy(zstd_level=1, chunk_bytes=20_000)
