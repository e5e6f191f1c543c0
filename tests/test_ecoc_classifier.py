import numpy as np
import pandas as pd
import pytest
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
    np.testing.assert_allclose(
        ECOCClassifier(SVC(gamma=0.1, tol=1e-8)).fit(X, Y).column_scores(X_TEST), expected, atol=1e-5
    )


def test_one_vs_all_is_scikit_learns():
    ours, theirs = (
        ECOCClassifier(RidgeClassifier(), code="ova").fit(X, Y),
        OneVsRestClassifier(RidgeClassifier()).fit(X, Y),
    )
    np.testing.assert_allclose(ours.column_scores(X_TEST), theirs.decision_function(X_TEST), atol=1e-10)
    np.testing.assert_array_equal(ours.predict(X_TEST), theirs.predict(X_TEST))


@pytest.mark.parametrize(
    "model", [ECOCClassifier(RidgeClassifier()), IncrementalSVC(kernel="linear", C=0.05)], ids=["ecoc", "svc"]
)
@pytest.mark.parametrize("code", ["dense", "sparse", "hadamard", *LEARNED_CODES])
def test_every_code_learns_the_digits(model, code):
    assert model.set_params(code=code, random_state=0).fit(X, Y).score(X_TEST, Y_TEST) > 0.88


@pytest.mark.parametrize("model", [ECOCClassifier(RidgeClassifier()), IncrementalSVC()], ids=["ecoc", "svc"])
@pytest.mark.parametrize("decoder", [*DECODERS, lambda scores, code: -scores @ code.T])
def test_every_decoder_works(model, decoder):
    assert (
        model.set_params(decoder=decoder, code="hadamard", random_state=0).fit(X[:500], Y[:500]).score(X_TEST, Y_TEST)
        > 0.85
    )


def test_parallel_and_serial_fits_agree_for_an_unseeded_learner():
    models = [
        ECOCClassifier(DecisionTreeClassifier(max_features=4), code="dense", random_state=0, n_jobs=n) for n in (1, 2)
    ]
    np.testing.assert_array_equal(*(model.fit(X, Y).column_scores(X) for model in models))


def test_a_stream_equals_one_fit_even_while_some_columns_have_no_rows():
    stream = ECOCClassifier(MultinomialNB())
    for digit in range(10):
        stream.partial_fit(X[Y == digit], Y[Y == digit], classes=range(10))
        assert np.isfinite(stream.decision_function(X_TEST)).all()
    np.testing.assert_allclose(
        stream.column_scores(X_TEST), ECOCClassifier(MultinomialNB()).fit(X, Y).column_scores(X_TEST), atol=1e-9
    )
    with pytest.raises(ValueError, match="label 11"):
        stream.partial_fit(X[:1], [11])


def test_the_learner_can_be_a_pipeline_over_text_or_take_weights():
    texts, labels = ["red rose", "red wine", "blue sky", "blue sea", "green leaf", "green tea"], list("rrbbgg")
    model = ECOCClassifier(make_pipeline(CountVectorizer(), LogisticRegression())).fit(texts, labels)
    assert model.predict(["blue moon", "green door"]).tolist() == ["b", "g"]
    heavy = ECOCClassifier(make_pipeline(StandardScaler(), LogisticRegression())).fit(
        IRIS.X, IRIS.y, np.where(IRIS.y == 2, 1000, 1)
    )
    assert (heavy.predict(IRIS.X) == 2).sum() > 55


def test_a_precomputed_kernel():
    options = {"calibrate": True, "random_state": 0}
    given = cross_val_predict(
        ECOCClassifier(SVC(kernel="precomputed"), **options), rbf_kernel(IRIS.X), IRIS.y, method="predict_proba"
    )
    np.testing.assert_allclose(
        given,
        cross_val_predict(ECOCClassifier(SVC(gamma=0.25), **options), IRIS.X, IRIS.y, method="predict_proba"),
        atol=1e-3,
    )


@pytest.mark.parametrize("model", [ECOCClassifier(GaussianNB()), IncrementalSVC()], ids=["ecoc", "svc"])
def test_labelled_codes_are_matched_by_label(model):
    names = ["virginica", "setosa", "versicolor"]
    frame = pd.DataFrame([[1, 1], [-1, 0], [1, -1]], index=names)
    np.testing.assert_array_equal(
        model.set_params(code=frame).fit(IRIS.X, IRIS.class_names[IRIS.y]).code_, frame.sort_index()
    )
    design = design_mute(pd.DataFrame(1.0, names, names), n_bits=4, n_hot=2, random_state=0)
    model.set_params(code=design).fit(IRIS.X, IRIS.class_names[IRIS.y])
    np.testing.assert_array_equal(model.code_, design.to_ecoc()[[1, 2, 0]])
    with pytest.raises(ValueError, match=r"2 \* code - 1"):
        model.set_params(code=np.eye(3)).fit(IRIS.X, IRIS.y)


def test_probabilities_must_be_asked_for():
    assert not hasattr(ECOCClassifier(SVC()).fit(IRIS.X, IRIS.y), "predict_proba")


@pytest.mark.slow
@pytest.mark.parametrize("C", [1, 10])
@pytest.mark.parametrize("name", ["satimage", "letter", "pendigits", "segmentation", "optdigits", "shuttle"])
def test_the_default_decoder_is_as_accurate_as_voting(name, C, table_split):
    X, X_test, y, y_test = table_split(name)
    votes = SVC(C=C).fit(X, y).score(X_test, y_test)
    assert ECOCClassifier(SVC(C=C, gamma=1 / X.shape[1] / X.var())).fit(X, y).score(X_test, y_test) >= votes - 0.003


@pytest.mark.slow
@pytest.mark.parametrize("name", ["satimage", "letter"])
def test_log_loss_is_no_worse_than_scikit_learns_calibration(name, table_split):
    X, X_test, y, y_test = table_split(name)
    peer = log_loss(y_test, CalibratedClassifierCV(SVC(C=10), n_jobs=2).fit(X, y).predict_proba(X_test))
    for model in (ECOCClassifier(SVC(C=10), calibrate=True, random_state=0), IncrementalSVC(C=10)):
        assert log_loss(y_test, model.fit(X, y).predict_proba(X_test)) <= peer
