from dist_ckpt.testing import StrategyConformance


class TestTorchDist(StrategyConformance):
    strategy = "torch_dist"
