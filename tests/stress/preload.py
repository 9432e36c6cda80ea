"""Imported by the process that ranks are forked from, so that no job pays for first uses."""

import gc
import tempfile

import torch

import dist_ckpt
import tests.stress.corruptions
import tests.stress.trainer  # noqa: F401
from dist_ckpt.storage.s3.client import client_for
from tests.stress.oracle import state_of, stored_serial
from tests.support.s3 import S3Server

torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    for strategy in ("torch_dist", "zarr"):
        dist_ckpt.save(state_of(0, 1, 1), folder, strategy)
        stored_serial(folder, None)
dist_ckpt.open_store("s3://unused", S3Server.options_at(1))
client_for(S3Server.options_at(1))  # It sends nothing.
gc.freeze()  # A collection in a rank would copy all of torch's pages.
