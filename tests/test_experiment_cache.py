"""A cell runs again when its code or its device changes, and only then; and the runner leaves the process as it was."""

import importlib
import os
import shutil
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import ecoc_lit
from ecoc_lit.common.threads import thread_map
from ecoc_lit.experiments.keys import fingerprint
from ecoc_lit.experiments.runner import make_grid, run_grid

IMPORTS = """
import collections, dataclasses, enum, functools, re, threading, typing
import numba, numpy as np, pandas as pd, torch
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC
"""

# Each program defines `cell`, whose fingerprint must depend on the number that replaces VALUE.
PROGRAMS = {
    "body": "def cell(): return VALUE",
    "default": "def cell(x=VALUE): return x",
    "keyword default": "def cell(*, x=VALUE): return x",
    "closure": "def make(x): return lambda: x\ncell = make([VALUE])",
    "global": "RATE = VALUE\ndef cell(): return RATE",
    "inner function": "RATE = VALUE\ndef cell(): return [(lambda: RATE)() for _ in range(2)]",
    "helper's helper": "def deep(): return VALUE\ndef helper(): return deep()\ndef cell(): return helper()",
    "recursion": "def helper(n): return cell(n - 1) + VALUE\ndef cell(n): return helper(n)",
    "table of helpers": "HELPERS = {'a': lambda: VALUE}\ndef cell(): return HELPERS['a']()",
    "set": "NAMES = {'a', 'b', 'c', 'VALUE'}\ndef cell(x): return x in {'d', 'e', 'f', 'g'} or x in NAMES",
    "partial": "cell = functools.partial(max, VALUE)",
    "cached helper": "@functools.cache\ndef helper(): return VALUE\ndef cell(): return helper()",
    "compiled helper": "@numba.njit\ndef helper(): return VALUE\ndef cell(): return helper()",
    "decorated": "@torch.no_grad()\ndef cell(): return VALUE",
    "method": "class A:\n  def f(self): return VALUE\nclass B(A): pass\ndef cell(): return B().f()",
    "class method": "class A:\n  @classmethod\n  def f(cls): return VALUE\ndef cell(): return A.f()",
    "static method": "class A:\n  @staticmethod\n  def f(): return VALUE\ndef cell(): return A.f()",
    "property": "class A:\n  @property\n  def f(self): return VALUE\ndef cell(): return A().f",
    "cached property": "class A:\n  @functools.cached_property\n  def f(self): return VALUE\ncell = lambda: A().f",
    "bound method": "class A:\n  def f(self): return self.x\na = A()\na.x = VALUE\ncell = a.f",
    "callable object": "class A:\n  def __call__(self): return VALUE\ncell = A()",
    "dataclass": "@dataclasses.dataclass\nclass A:\n  x: int\na = A(VALUE)\ndef cell(): return a.x",
    "named tuple": "class A(typing.NamedTuple):\n  x: int = VALUE\ndef cell(): return A().x",
    "enum": "class A(enum.Enum):\n  x = VALUE\ndef cell(): return A.x",
    "deque": "queue = collections.deque([VALUE])\ndef cell(): return queue[0]",
    "pattern": "pattern = re.compile('VALUE')\ndef cell(): return pattern",
    "array": "X = np.zeros(5000)\nX[2500] = VALUE\ndef cell(): return X.sum()",
    "frame": "frame = pd.DataFrame({'a': ['x', 'VALUE'], 'b': [0.5, 1]})\ndef cell(): return frame",
    "estimator": "model = SVC(C=VALUE).fit([[0], [1]], [0, 1])\ndef cell(): return model",
    "function in an estimator": "step = FunctionTransformer(lambda x: x + VALUE)\ndef cell(): return step",
    "network": "torch.manual_seed(VALUE)\nnet = torch.nn.Linear(2, 2)\ndef cell(): return net",
    "library function": "f = [None, np.mean, np.median][VALUE]\ndef cell(): return f",
    "beside a lock": "state = [threading.Lock(), VALUE]\ndef cell(): return state",
}


def define(program, value=1):
    """The function `cell`, with no source file, as in a notebook."""
    namespace = {"__name__": "__main__"}
    with torch.random.fork_rng(devices=[]):
        exec(IMPORTS + program.replace("VALUE", str(value)), namespace)
    return namespace["cell"]


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_fingerprint_follows_what_a_function_names(program):
    first = fingerprint(define(program))
    assert fingerprint(define(program, value=2)) != first
    assert fingerprint(define("\n\n# moved down\n" + program)) == first


def test_the_fingerprint_ignores_what_a_function_does_not_name():
    program = "real = VALUE\ndef other(): return VALUE\ndef cell(x): return x.real"
    assert fingerprint(define(program, value=1)) == fingerprint(define(program, value=2))


@pytest.mark.parametrize("name", ["cached helper", "compiled helper", "dataclass", "method", "network"])
def test_using_a_function_does_not_change_its_fingerprint(name):
    cell = define(PROGRAMS[name])
    before = fingerprint(cell)
    cell()
    assert fingerprint(cell) == before


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes and imports the user's module `my_helpers`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would not notice an edit within the second
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def write(source):
        (tmp_path / "my_helpers.py").write_text(source)
        sys.modules.pop("my_helpers", None)
        importlib.invalidate_caches()
        return importlib.import_module("my_helpers")

    yield write
    sys.modules.pop("my_helpers", None)


@pytest.mark.parametrize(
    "program",
    [
        "from my_helpers import helper\ndef cell(): return helper()",
        "import my_helpers\ndef cell(): return my_helpers.helper()",
        "def cell():\n  from my_helpers import helper\n  return helper()",
        "def cell():\n  import not_installed, my_helpers\n  return my_helpers.helper()",
    ],
)
def test_the_fingerprint_follows_imports_of_the_users_modules(program, write_module):
    fingerprints = []
    for value in (1, 2, 1):
        write_module(f"def helper(): return {value}")
        fingerprints.append(fingerprint(define(program)))
    assert fingerprints[0] != fingerprints[1]
    assert fingerprints[0] == fingerprints[2]


def test_a_changed_function_runs_again_and_the_old_result_is_kept(tmp_path):
    program = "import time\ndef helper(): return VALUE\ndef cell(device): return [helper(), time.time_ns()]"
    results = []
    for value in (1, 2, 1):
        [cell] = run_grid(define(program, value), [{}], tmp_path, n_jobs=1)
        results.append(cell["result"])
    assert [value for value, _ in results] == [1, 2, 1]
    assert results[2] == results[0]


def test_local_workers_run_the_edited_module(tmp_path, write_module):
    for value in (1, 2):
        module = write_module(f"import os\ndef cell(device): return [{value}, os.getpid()]")
        [cell] = run_grid(module.cell, [{}], tmp_path, n_jobs=2)
        found, process = cell["result"]
        assert found == value
        assert process != os.getpid()


SCRIPT = """
from ecoc_lit.experiments.keys import fingerprint
from ecoc_lit.experiments.runner import run_grid
from test_experiment_cache import PROGRAMS, define

def cell(device):
    print("the cell ran")

run_grid(cell, [{}], "cells", n_jobs=1)
for name, program in PROGRAMS.items():
    print(name, fingerprint(define(program)))
"""


def test_a_new_process_runs_a_cell_again_only_if_the_package_has_changed(tmp_path):
    package = tmp_path / "ecoc_lit"  # beside the script, so it is the copy that is imported
    shutil.copytree(Path(ecoc_lit.__file__).parent, package)
    shutil.copy(__file__, tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)

    def run_script(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        return subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=environment, text=True)

    ran, *fingerprints = run_script(hash_seed=1).splitlines()
    assert ran == "the cell ran"
    assert len(fingerprints) == len(PROGRAMS)
    assert run_script(hash_seed=2).splitlines() == fingerprints
    with open(package / "svm/kernels.py", "a") as file:
        file.write("\nEDITED = True\n")
    assert run_script(hash_seed=3).splitlines() == [ran, *fingerprints]


def test_the_key_holds_the_device_that_auto_means(tmp_path, monkeypatch):
    def cell(device):
        return time.time_ns()

    def run(device, accelerator=None, card="Card A"):
        present = torch.device(accelerator) if accelerator else None
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: present)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
        [finished] = run_grid(cell, [{}], tmp_path, n_jobs=1, device=device)
        return finished["result"]

    on_cpu = run("auto")
    on_cuda = run("auto", "cuda")
    assert len({on_cpu, on_cuda, run("auto", "mps"), run("auto", "cuda", card="Card B")}) == 4
    assert run("cpu", "cuda") == on_cpu
    assert run("cuda", "cuda") == on_cuda
    assert run("cuda:0", "cuda") == on_cuda


def thread_counts():
    return [torch.get_num_threads(), *(library["num_threads"] for library in threadpool_info())]


def in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def process_settings():
    return thread_counts(), in_a_new_thread(torch.get_num_threads), list(warnings.filters)


@pytest.fixture
def three_threads():
    """The suite may run on one thread, where a limit that was left behind would not show."""
    before = torch.get_num_threads()
    # While the thread that set OpenBLAS's limit lives, threadpoolctl lets no other thread change it.
    limits = in_a_new_thread(threadpool_limits, 3, "blas")
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
    in_a_new_thread(limits.restore_original_limits)


def slow_cell(seconds, device):
    time.sleep(seconds)
    return thread_counts()


def test_a_cell_gets_one_thread_and_even_a_failed_one_gives_the_others_back(tmp_path, three_threads):
    before = process_settings()
    [cell] = run_grid(slow_cell, make_grid(seconds=0), tmp_path, n_jobs=1)
    assert set(cell["result"]) == {1}
    with pytest.raises(ValueError, match="non-negative"):
        run_grid(slow_cell, make_grid(seconds=-1), tmp_path, n_jobs=1)
    assert process_settings() == before


def test_overlapping_grids_leave_the_process_as_it_was(tmp_path, three_threads):
    before = process_settings()
    with ThreadPoolExecutor(3) as pool:
        runs = []
        for seconds in (0.1, 0.15, 0.2):  # each starts during the one before, and ends after it
            grid = make_grid(seconds=[seconds, seconds + 0.01])
            runs.append(pool.submit(run_grid, slow_cell, grid, tmp_path, n_jobs=1))
            time.sleep(0.05)
    for run in runs:
        torch_threads = [cell["result"][0] for cell in run.result()]
        assert torch_threads == [1, 1]
    assert process_settings() == before


def test_a_grid_that_overlaps_an_estimators_threads_leaves_the_process_as_it_was(tmp_path, three_threads):
    before = process_settings()
    started = threading.Event()

    def job(seconds):
        started.set()
        time.sleep(seconds)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(thread_map, job, [0.3, 0.3], n_jobs=2)
        started.wait()
        run_grid(slow_cell, make_grid(seconds=0.5), tmp_path, n_jobs=1)
        other.result()
    assert process_settings() == before


def test_an_error_in_a_worker_stops_the_others_and_changes_no_setting(tmp_path, three_threads):
    def cell(seconds, device):
        time.sleep(seconds)

    before = process_settings()
    with pytest.raises(ValueError, match="in the cell .*-1"):
        run_grid(cell, make_grid(seconds=[-1, 600]), tmp_path, n_jobs=2)
    assert not list(tmp_path.iterdir())
    assert process_settings() == before
