"""Runs a notebook in a new process, as `nbdev-test` does, without importing torch anew for each one."""

import multiprocessing
import os
import sys

HEAVY_LIBRARIES = ["nbdev.test", "matplotlib.pyplot", "numba", "pandas", "scipy.stats", "sklearn.svm", "torch._dynamo"]

# The fork server imports those once and computes nothing, so it has no threads or state to pass on.
CONTEXT = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
CONTEXT.set_forkserver_preload(HEAVY_LIBRARIES)


def run(path, environment, skip, log):
    from nbdev.test import test_nb

    os.environ.update(environment)
    os.chdir(path.parent)
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    passed, _ = test_nb(path, skip_flags=skip)
    sys.exit(not passed)


def notebook_passes(path, scratch, skip):
    """Whether every cell runs, but for those with a flag in `skip`. A failure's traceback is printed."""
    log = scratch / "errors.log"
    environment = os.environ | {"IPYTHONDIR": str(scratch)}
    process = CONTEXT.Process(target=run, args=(path, environment, skip, log))
    process.start()
    process.join()
    print(log.read_text())
    return process.exitcode == 0
