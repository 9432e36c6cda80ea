"""python -m tests.stress: signals in mid-save, and damaged files. Exits with 1 on any fault."""

import argparse
import faulthandler
import logging
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from math import ceil

import torch

from dist_ckpt import CheckpointWarning
from tests.stress.corruptions import TARGETS, run_corruptions
from tests.stress.damaged_runs import run_damaged_steps
from tests.stress.kills import ALL_SERIES, run_series
from tests.stress.lost_hosts import run_lost_hosts
from tests.support.s3 import S3Server, keep_away_from_aws

_SHARES = {"sync": 17, "thread": 17, "process": 8}  # Starting workers is what takes the time.
_FAULTS = {"kills": 500, "interrupts": 400, "stops": 300, "corruptions": 500, "damaged-steps": 300}
_FAULTS["lost-hosts"] = 100
_LONGEST_SILENCE = 1800
_HEADINGS = [
    *("signals", "phase", "victim", "target", "mode", "habit", "checked"),
    *("corruptions", "damage", "format", "outcome", "damaged steps", "local tier"),
]


def _tasks(arguments):
    shares = sum(_SHARES[series.mode] for series in ALL_SERIES)
    totals = {
        "SIGKILL": arguments.kills,
        "SIGINT": arguments.interrupts,
        "SIGSTOP": arguments.stops,
    }
    for series in ALL_SERIES if any(totals.values()) else ():
        wanted = {name: ceil(n * _SHARES[series.mode] / shares) for name, n in totals.items()}
        title = f"{sum(wanted.values())} signals: {', '.join(series)}"
        yield title, partial(run_series, series, wanted)
    for target in TARGETS if arguments.corruptions else ():
        count = ceil(arguments.corruptions / len(TARGETS))
        yield f"{count} corruptions: {target}", partial(run_corruptions, target, count)
    for target in TARGETS if arguments.damaged_steps else ():
        count = ceil(arguments.damaged_steps / len(TARGETS))
        yield f"{count} damaged steps: {target}", partial(run_damaged_steps, target, count)
    for title, rooted in {"with": True, "without": False}.items() if arguments.lost_hosts else ():
        count = ceil(arguments.lost_hosts / 2)
        yield f"{count} kills: local tier {title} a root", partial(run_lost_hosts, rooted, count)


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
    for name, count in _FAULTS.items():
        parser.add_argument(f"--{name}", type=int, default=count, help="at least this many")
    parser.add_argument("--lanes", type=int, default=4, help="jobs at a time")
    parser.add_argument("--only", default="", help="run the lines of the output that contain this")
    arguments = parser.parse_args()
    keep_away_from_aws()
    torch.set_num_threads(1)
    logging.getLogger("dist_ckpt").setLevel(logging.CRITICAL)
    warnings.simplefilter("error", CheckpointWarning)  # Such as a reader's, that a step is corrupt.
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # Each survivor would print a C++ stack.
    multiprocessing.set_forkserver_preload(["tests.stress.preload"])
    folder = tempfile.mkdtemp(prefix="dist_ckpt-stress-")
    if _run(arguments, folder):
        sys.exit(f"The files are kept in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
