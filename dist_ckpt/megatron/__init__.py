"""Runs Megatron-LM, NeMo and Megatron-Bridge on dist_ckpt, without a change to their code."""

__all__ = ["install"]


def install() -> None:
    """Put dist_ckpt behind `megatron.core.dist_checkpointing`. Every rank must call it.

    It also reaches names that were imported and queues that were made before. A second call does
    nothing. It raises, and changes nothing, if it does not understand the installed release.
    """
    # Late, so that the launcher imports torch no earlier than the script does.
    from . import patching

    patching.install()
