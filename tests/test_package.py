import subprocess
import sys

import pytest

import ecoc_lit

LIGHT_USE = """
import sys
from ecoc_lit import ECOCClassifier, IncrementalSVC, decode, load_dataset, make_code
iris = load_dataset("iris")
IncrementalSVC(code="dense").fit(iris.X, iris.y).predict_proba(iris.X)
ECOCClassifier(IncrementalSVC()).fit(iris.X, iris.y).predict(iris.X)
print("loaded:", *sorted({"sklearn", "torch", "ortools", "matplotlib"} & set(sys.modules)))
"""


def test_the_first_two_chapters_load_no_heavy_library():
    process = subprocess.run([sys.executable, "-c", LIGHT_USE], check=True, capture_output=True, text=True)
    assert process.stdout.strip() == "loaded: sklearn"


@pytest.mark.parametrize("name", ecoc_lit.__all__)
def test_public_names_import_and_are_documented(name):
    assert getattr(ecoc_lit, name).__doc__


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError):
        _ = ecoc_lit.nonsense
