"""An evaluator beside a job. It may find a checkpoint gone, but never damaged, wrong or older."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dist_ckpt
from dist_ckpt.testing.samples import blank, matches, model_state
from tests.stress.oracle import Fault, step_of

_KEYS = ("rows", "columns", "flat")


@contextmanager
def reading_beside(ledger, counts):
    has_ended = threading.Event()

    def read_on():
        newest = 0
        while not has_ended.wait(0.3):
            try:
                serial = _read(ledger)
            except dist_ckpt.CheckpointNotFoundError:
                counts["checked", "reads that found nothing"] += 1
                continue
            except (dist_ckpt.CheckpointingException, dist_ckpt.CheckpointWarning) as error:
                raise Fault(f"A reader beside the job got {error!r}") from error
            if step_of(serial) < newest:
                raise Fault(f"A reader beside the job got step {step_of(serial)} after {newest}")
            newest = step_of(serial)
            counts["checked", "reads beside a job"] += bool(serial)

    with ThreadPoolExecutor(1) as thread:
        reader = thread.submit(read_on)
        try:
            yield
        finally:
            has_ended.set()
        reader.result()


def _read(ledger):
    """The serial of what it has read, or 0 if a run has no step."""
    request, options = blank(model_state(0, 1)), {"storage_options": ledger.options}
    state = {key: request[key] for key in _KEYS} | {"step": 0}
    if not ledger.has_retention:
        serial = dist_ckpt.load(state, ledger.root, **options)["step"]
    elif dist_ckpt.CheckpointManager(ledger.root, **options).restore(state) is None:
        return 0
    else:
        serial = state["step"]
    expected = model_state(0, 1, serial)
    if not all(matches(state[key].data, expected[key]) for key in _KEYS):
        raise Fault(f"A reader beside the job got wrong values for save {serial}")
    return serial
