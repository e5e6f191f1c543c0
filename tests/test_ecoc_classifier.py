import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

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
