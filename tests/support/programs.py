"""Runs a program as a user would."""

import os
import signal
import subprocess


def run_program(command, **environment):
    """Its standard output. It must succeed."""
    with subprocess.Popen(
        command,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate()
        except BaseException:
            # The deadline passed. The group includes torchrun, which then stops its ranks.
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, output + errors
    return output
