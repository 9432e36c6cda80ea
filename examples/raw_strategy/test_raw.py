from dist_ckpt.testing import StrategyConformance


class TestRaw(StrategyConformance):
    strategy = "raw"
