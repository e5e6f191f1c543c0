"""Ctrl-C stops every search of `design_mute`. Run as a script, this file is the process that receives the signals."""

import ctypes
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
from ortools.sat.python.cp_model import CpSolver

from ecoc_lit import design_mute
from ecoc_lit.mute import annealing, fast_search, repair, structure
from ecoc_lit.mute.objective import Budget, Found, Task, random_words

UPPER = np.triu(np.random.default_rng(0).random((10, 10)), k=1)
WEIGHTS = UPPER + UPPER.T
ENDLESS = 1e6  # An effort that takes days


def anneal_endlessly():
    rng = np.random.RandomState(0)
    annealing.anneal(Task(WEIGHTS, 10, 4), random_words(10, 10, 4, rng), distance=2, n_moves=1e13, rng=rng)


def seek_an_impossible_distance():
    search = structure.CyclicSearch(10, n_bits=10, n_hot=4, cycle=1, rng=np.random.RandomState(0))
    search.reach(target=6, work=1e15)


def repair_endlessly():
    singular = design_mute(WEIGHTS, n_hot=4, conditioned=False, effort=0.1, random_state=0).codewords
    repair.repair(Task(WEIGHTS, 10, 4), Found(singular, []), np.random.RandomState(0), Budget(ENDLESS))


def endless_design(weights, **options):
    return partial(design_mute, weights, effort=ENDLESS, random_state=0, **options)


# Each search, with the owner and name of the call in which it spends its time.
SEARCHES = {
    "ilp": (endless_design(WEIGHTS, n_hot=4, method="ilp"), CpSolver, "solve"),
    "narrow": (endless_design(14, n_hot=6, method="narrow"), CpSolver, "solve"),
    "shuffle": (endless_design(14, n_hot=6, method="shuffle"), CpSolver, "solve"),
    "cyclic search": (seek_an_impossible_distance, structure, "_separate"),
    "annealing": (anneal_endlessly, annealing, "_anneal"),
    "rebuilding": (endless_design(WEIGHTS, n_hot=4), fast_search, "_rebuild"),
    "repairing": (repair_endlessly, repair, "refit"),
}


def on_first_call(owner, name, action):
    """A patch that runs `action` just before the first call of a function."""
    original = getattr(owner, name)
    pending = [action]

    def patched(*args):
        if pending:
            pending.pop()()
        return original(*args)

    return mock.patch.object(owner, name, patched)


def handler_works():
    """`signal.getsignal` would not notice a handler that C++ had replaced, so we use a real signal."""
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        return True
    return False


def receive_signals():
    """Run each search that is named on standard input, and report how it ended."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
    design_mute(WEIGHTS, n_hot=4, effort=0.1, random_state=0)  # compiles the loops
    # A solver that is still finding codes calls Python, which notices the signal. The hard case is one that is not.
    solve = CpSolver.solve
    CpSolver.solve = lambda solver, model, callback: solve(solver, model)
    threads_before = set(threading.enumerate())
    for line in sys.stdin:
        search, owner, name = SEARCHES[line.strip()]
        try:
            with on_first_call(owner, name, partial(print, "searching", flush=True)):
                search()
        except KeyboardInterrupt:
            new_threads = [thread.name for thread in set(threading.enumerate()) - threads_before]
            print(json.dumps({"new_threads": new_threads, "handler_works": handler_works()}), flush=True)
        else:
            sys.exit("the search ended with no KeyboardInterrupt")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")
def test_ctrl_c_stops_every_search_within_a_second():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ThreadPoolExecutor(1) as reader, subprocess.Popen([sys.executable, __file__], **pipes) as child:

        def next_line(timeout):
            return reader.submit(child.stdout.readline).result(timeout)

        try:
            for name in SEARCHES:
                print(name, file=child.stdin, flush=True)
                assert next_line(timeout=300) == "searching\n", name
                time.sleep(0.5)
                child.send_signal(signal.SIGINT)
                assert json.loads(next_line(timeout=1)) == {"new_threads": [], "handler_works": True}, name
        finally:
            child.kill()


def solver_threads():
    return [thread for thread in threading.enumerate() if thread.name == "CP-SAT"]


@pytest.mark.parametrize("method", ["auto", "ilp", "narrow", "shuffle"])
def test_other_threads_design_the_same_code(method):
    design = partial(design_mute, WEIGHTS, n_hot=4, method=method, effort=0.02, random_state=0)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(design) for _ in range(2)]
    expected = design().codewords
    for future in futures:
        np.testing.assert_array_equal(future.result().codewords, expected)
    assert not solver_threads()


def test_an_interrupt_off_the_main_thread_stops_a_solver_that_has_not_yet_begun():
    """Signals reach only the main thread. A notebook kernel interrupts another by setting an exception in it."""

    def design():
        caller = ctypes.c_ulong(threading.get_ident())

        def interrupt_and_dawdle():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(caller, ctypes.py_object(KeyboardInterrupt))
            time.sleep(0.3)  # the first requests to stop come too early

        with on_first_call(CpSolver, "solve", interrupt_and_dawdle):
            design_mute(WEIGHTS, n_hot=4, method="ilp", effort=ENDLESS, time_limit=20)

    with ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(design).exception(timeout=10), KeyboardInterrupt)
        assert not solver_threads()


def test_an_error_in_the_solver_reaches_the_caller():
    with mock.patch.object(CpSolver, "solve", side_effect=MemoryError), pytest.raises(MemoryError):
        design_mute(4, method="ilp")


def test_the_length_of_a_compiled_call_does_not_change_the_code(monkeypatch):
    design = partial(design_mute, WEIGHTS, n_bits=19, n_hot=9, effort=0.5, random_state=0)
    expected = design()
    monkeypatch.setattr(structure, "WORK_PER_CALL", 1)
    monkeypatch.setattr(annealing, "WORK_PER_CALL", 1000)
    code = design()
    np.testing.assert_array_equal(code.codewords, expected.codewords)
    np.testing.assert_array_equal(code.history, expected.history)


if __name__ == "__main__":
    receive_signals()
