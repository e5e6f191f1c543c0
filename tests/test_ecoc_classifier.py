import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import ThreadpoolController

from ecoc_lit import ECOCClassifier, IncrementalSVC, design_mute, load_dataset
from ecoc_lit.common.datasets import digits_split
from ecoc_lit.ecoc.decoding import DECODERS
from ecoc_lit.ecoc.designs import LEARNED_CODES

X, X_TEST, Y, Y_TEST = digits_split()
IRIS = load_dataset("iris")


def test_one_vs_one_scores_are_libsvms():
    expected = SVC(gamma=0.1, tol=1e-8, decision_function_shape="ovo").fit(X, Y).decision_function(X_TEST)
    model = ECOCClassifier(SVC(gamma=0.1, tol=1e-8)).fit(X, Y)
    np.testing.assert_allclose(model.column_scores(X_TEST), expected, atol=1e-5)


def test_one_vs_all_is_scikit_learns():
    ours = ECOCClassifier(RidgeClassifier(), code="ova").fit(X, Y)
    theirs = OneVsRestClassifier(RidgeClassifier()).fit(X, Y)
    np.testing.assert_allclose(ours.column_scores(X_TEST), theirs.decision_function(X_TEST), atol=1e-10)
    np.testing.assert_array_equal(ours.predict(X_TEST), theirs.predict(X_TEST))


@pytest.mark.parametrize(
    "model", [ECOCClassifier(RidgeClassifier()), IncrementalSVC(kernel="linear", C=0.05)], ids=["ecoc", "svc"]
)
@pytest.mark.parametrize("code", ["dense", "sparse", "hadamard", *LEARNED_CODES])
def test_every_code_learns_the_digits(model, code):
    model = clone(model).set_params(code=code, random_state=0)
    assert model.fit(X, Y).score(X_TEST, Y_TEST) > 0.88


def linear_decoder(scores, code):
    return -scores @ code.T


@pytest.mark.parametrize("model", [ECOCClassifier(RidgeClassifier()), IncrementalSVC()], ids=["ecoc", "svc"])
@pytest.mark.parametrize("decoder", [*DECODERS, linear_decoder])
def test_every_decoder_works(model, decoder):
    model = clone(model).set_params(decoder=decoder, code="hadamard", random_state=0)
    assert model.fit(X[:500], Y[:500]).score(X_TEST, Y_TEST) > 0.85


def test_parallel_and_serial_fits_agree_for_an_unseeded_learner():
    learner = DecisionTreeClassifier(max_features=4)
    serial = ECOCClassifier(learner, code="dense", random_state=0, n_jobs=1).fit(X, Y)
    parallel = ECOCClassifier(learner, code="dense", random_state=0, n_jobs=2).fit(X, Y)
    # On the training set, any two fully grown trees would agree.
    np.testing.assert_array_equal(parallel.column_scores(X_TEST), serial.column_scores(X_TEST))


def slow_learner(on_call=lambda: None):
    """A learner that is slow enough to be worth threads, and calls `on_call` whenever it fits or scores."""

    def pass_through(X):
        on_call()
        time.sleep(0.01)
        return X

    return make_pipeline(FunctionTransformer(pass_through), GaussianNB())


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_workers_can_select_columns_by_name(backend):
    frame = pd.DataFrame(IRIS.X, columns=["sepal length", "sepal width", "petal length", "petal width"])
    petals = make_column_transformer(("passthrough", ["petal length", "petal width"]))
    learner = make_pipeline(StandardScaler(), petals, slow_learner())  # the scaler keeps the names only if told to
    with config_context(transform_output="pandas"), joblib.parallel_config(backend=backend):
        model = ECOCClassifier(learner, calibrate=True, cv=2, n_jobs=2).fit(frame, IRIS.y)
        assert model.score(frame, IRIS.y) > 0.9
        assert model.transform(frame).columns.tolist() == ["bit0", "bit1", "bit2"]


def test_every_column_sees_the_callers_assume_finite():
    seen = []
    learner = slow_learner(lambda: seen.append(get_config()["assume_finite"]))
    frame = pd.DataFrame(IRIS.X)
    with config_context(assume_finite=True), joblib.parallel_config(backend="threading"):
        ECOCClassifier(learner, n_jobs=2).fit(frame, IRIS.y).predict(frame)
    assert seen == [True] * 6  # three columns, each fitted and scored


@pytest.fixture
def blas():
    """The BLAS libraries, allowed two threads each, so that a limit of one would show."""
    libraries = ThreadpoolController().select(user_api="blas")
    with libraries.limit(limits=2):
        if thread_counts(libraries) != {2}:
            pytest.skip("BLAS will not take two threads here")
        # Recent threadpoolctl ignores other threads' limits while this one holds its own, which would hide any leak.
        for library in libraries.lib_controllers:
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()
        yield libraries


def thread_counts(libraries):
    return {library["num_threads"] for library in libraries.info()}


def test_overlapping_fits_and_predictions_leave_the_thread_counts(blas):
    start_together = threading.Barrier(3)

    def fit_and_score(_):
        start_together.wait(timeout=60)
        with joblib.parallel_config(backend="threading"):
            return ECOCClassifier(slow_learner(), n_jobs=2).fit(IRIS.X, IRIS.y).score(IRIS.X, IRIS.y)

    with ThreadPoolExecutor(3) as callers:
        accuracies = list(callers.map(fit_and_score, range(9)))
    assert min(accuracies) > 0.9
    assert thread_counts(blas) == {2}


def test_learners_that_limit_blas_in_two_threads_leave_the_thread_counts(blas):
    """KMeans, for one, saves the count, lowers it and puts it back. Of two at once, one saves the lowered count."""
    first_is_in = threading.Event()
    second_is_in = threading.Event()
    first_is_out = threading.Event()
    be_first = threading.Lock()

    def overlap_limits():
        if be_first.acquire(blocking=False):
            with blas.limit(limits=1):
                first_is_in.set()
                assert second_is_in.wait(timeout=60)
            first_is_out.set()
        else:
            assert first_is_in.wait(timeout=60)
            with blas.limit(limits=1):
                second_is_in.set()
                assert first_is_out.wait(timeout=60)

    with joblib.parallel_config(backend="threading", n_jobs=2):
        ECOCClassifier(slow_learner(overlap_limits), code="ordinal").fit(IRIS.X, IRIS.y)  # two columns
    assert thread_counts(blas) == {2}


def test_fits_inside_a_parallel_search_start_no_more_threads():
    threads_used = set()
    learner = slow_learner(lambda: threads_used.add(threading.current_thread()))
    search = GridSearchCV(ECOCClassifier(learner, n_jobs=-1), {}, cv=2, n_jobs=2, refit=False)
    with joblib.parallel_config(backend="threading"):
        search.fit(IRIS.X, IRIS.y)
    assert search.best_score_ > 0.9
    assert len(threads_used) <= 2


def test_a_stream_equals_one_fit_even_while_some_columns_have_no_rows():
    stream = ECOCClassifier(MultinomialNB())
    for digit in range(10):
        stream.partial_fit(X[Y == digit], Y[Y == digit], classes=range(10))
        assert np.isfinite(stream.decision_function(X_TEST)).all()
    at_once = ECOCClassifier(MultinomialNB()).fit(X, Y)
    np.testing.assert_allclose(stream.column_scores(X_TEST), at_once.column_scores(X_TEST), atol=1e-9)
    with pytest.raises(ValueError, match="label 11"):
        stream.partial_fit(X[:1], [11])


def test_the_learner_can_be_a_pipeline_over_text():
    texts = ["red rose", "red wine", "blue sky", "blue sea", "green leaf", "green tea"]
    labels = ["r", "r", "b", "b", "g", "g"]
    model = ECOCClassifier(make_pipeline(CountVectorizer(), LogisticRegression())).fit(texts, labels)
    assert model.predict(["blue moon", "green door"]).tolist() == ["b", "g"]


def test_weights_reach_the_last_step_of_a_pipeline():
    model = ECOCClassifier(make_pipeline(StandardScaler(), LogisticRegression()))
    unweighted = model.fit(IRIS.X, IRIS.y).predict(IRIS.X)
    weighted = model.fit(IRIS.X, IRIS.y, sample_weight=np.where(IRIS.y == 2, 1000, 1)).predict(IRIS.X)
    assert (unweighted == 2).sum() <= 55
    assert (weighted == 2).sum() > 55


def test_a_precomputed_kernel():
    def held_out_probabilities(learner, X):
        model = ECOCClassifier(learner, calibrate=True, random_state=0)
        return cross_val_predict(model, X, IRIS.y, method="predict_proba")

    from_kernel = held_out_probabilities(SVC(kernel="precomputed"), rbf_kernel(IRIS.X, gamma=0.25))
    from_features = held_out_probabilities(SVC(gamma=0.25), IRIS.X)
    np.testing.assert_allclose(from_kernel, from_features, atol=1e-3, equal_nan=False)


@pytest.mark.parametrize("model", [ECOCClassifier(GaussianNB()), IncrementalSVC()], ids=["ecoc", "svc"])
def test_labelled_codes_are_matched_by_label(model):
    model = clone(model)
    labels = IRIS.class_names[IRIS.y]
    names = ["virginica", "setosa", "versicolor"]
    frame = pd.DataFrame([[1, 1], [-1, 0], [1, -1]], index=names)
    model.set_params(code=frame).fit(IRIS.X, labels)
    np.testing.assert_array_equal(model.code_, frame.sort_index())

    design = design_mute(pd.DataFrame(1.0, names, names), n_bits=4, n_hot=2, random_state=0)
    model.set_params(code=design).fit(IRIS.X, labels)
    np.testing.assert_array_equal(model.code_, design.to_ecoc()[np.argsort(names)])

    with pytest.raises(ValueError, match=r"2 \* code - 1"):
        model.set_params(code=np.eye(3)).fit(IRIS.X, IRIS.y)


def test_probabilities_must_be_asked_for():
    assert not hasattr(ECOCClassifier(SVC()).fit(IRIS.X, IRIS.y), "predict_proba")
    assert hasattr(ECOCClassifier(SVC(), calibrate=True).fit(IRIS.X, IRIS.y), "predict_proba")


@pytest.mark.slow
@pytest.mark.parametrize("C", [1, 10])
@pytest.mark.parametrize("name", ["satimage", "letter", "pendigits", "segmentation", "optdigits", "shuttle"])
def test_the_default_decoder_is_as_accurate_as_voting(name, C, table_split):
    X, X_test, y, y_test = table_split(name)
    voting = SVC(C=C).fit(X, y)
    gamma = 1 / X.shape[1] / X.var()  # "scale" would give each column its own
    soft_voting = ECOCClassifier(SVC(C=C, gamma=gamma)).fit(X, y)
    assert soft_voting.score(X_test, y_test) >= voting.score(X_test, y_test) - 0.003


@pytest.mark.slow
@pytest.mark.parametrize("name", ["satimage", "letter"])
def test_log_loss_is_no_worse_than_scikit_learns_calibration(name, table_split):
    X, X_test, y, y_test = table_split(name)

    def loss_of(model):
        return log_loss(y_test, model.fit(X, y).predict_proba(X_test))

    peer_loss = loss_of(CalibratedClassifierCV(SVC(C=10), n_jobs=2))
    for model in (ECOCClassifier(SVC(C=10), calibrate=True, random_state=0), IncrementalSVC(C=10)):
        assert loss_of(model) <= peer_loss
