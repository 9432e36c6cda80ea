"""python -m tests.stress: SIGKILLs in mid-save, and damaged files. Exits with 1 on any fault."""

import argparse
import faulthandler
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from math import ceil

import torch

from tests.stress.corruptions import TARGETS, run_corruptions
from tests.stress.kills import ALL_SERIES, run_series
from tests.support.s3 import S3Server, keep_away_from_aws

_SHARES = {"sync": 17, "thread": 17, "process": 8}  # Starting workers is what takes the time.
_LONGEST_SILENCE = 1800
_HEADINGS = [
    *("kills", "phase", "victim", "target", "mode", "habit", "checked"),
    *("corruptions", "damage", "format", "outcome"),
]


def _tasks(arguments):
    shares = sum(_SHARES[series.mode] for series in ALL_SERIES)
    for series in ALL_SERIES if arguments.kills else ():
        kills = ceil(arguments.kills * _SHARES[series.mode] / shares)
        yield f"{kills} kills: {', '.join(series)}", partial(run_series, series, kills)
    for target in TARGETS if arguments.corruptions else ():
        count = ceil(arguments.corruptions / len(TARGETS))
        yield f"{count} corruptions: {target}", partial(run_corruptions, target, count)


def _run(arguments, folder):
    counts, faults, start = Counter(), 0, time.monotonic()
    with S3Server(folder) as s3, ThreadPoolExecutor(arguments.lanes) as lanes:
        print(f"Seed {arguments.seed}; S3 is {'MinIO' if s3.is_minio else 'moto'}", flush=True)
        titles = {
            lanes.submit(task, arguments.seed, folder, s3): title
            for title, task in _tasks(arguments)
            if arguments.only in title
        }
        faulthandler.dump_traceback_later(_LONGEST_SILENCE, exit=True)
        for done in as_completed(titles):
            faulthandler.dump_traceback_later(_LONGEST_SILENCE, exit=True)
            if error := done.exception():
                faults += 1
                traceback.print_exception(error)
            else:
                counts += done.result()
            verdict = "FAULT" if error else "ok"
            print(f"{time.monotonic() - start:5.0f} s  {verdict:5}  {titles[done]}", flush=True)
    for heading in _HEADINGS:
        found = sorted((name, count) for (of, name), count in counts.items() if of == heading)
        print(f"{heading:12}", "; ".join(f"{name}: {count}" for name, count in found))
    print(f"{'faults':12}", faults)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=500, help="at least this many")
    parser.add_argument("--corruptions", type=int, default=500, help="at least this many")
    parser.add_argument("--lanes", type=int, default=4, help="jobs at a time")
    parser.add_argument("--only", default="", help="run the lines of the output that contain this")
    arguments = parser.parse_args()
    keep_away_from_aws()
    torch.set_num_threads(1)
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # Each survivor would print a C++ stack.
    multiprocessing.set_forkserver_preload(["tests.stress.preload"])
    folder = tempfile.mkdtemp(prefix="dist_ckpt-stress-")
    if _run(arguments, folder):
        sys.exit(f"The files are kept in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
