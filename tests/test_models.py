"""Other people's classifiers train and are evaluated rightly, whatever form their scores take."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from networks import (
    HADAMARD,
    IMAGES,
    LABELS,
    TEST_IMAGES,
    TEST_LABELS,
    WORDS,
    accuracy,
    clean_accuracy,
    coded_mlp,
    mlp,
    same_weights,
    small_cnn,
)
from torch import nn
from torch.nn import functional as F

from ecoc_lit import (
    CodedNetwork,
    DeepECOCClassifier,
    add_ecoc_head,
    class_confusion,
    evaluate_robustness,
    plot_features,
    plot_gallery,
    run_network,
    train_network,
)
from ecoc_lit.nets.seeding import seeded

QUICK = {"epochs": 3, "learning_rate": 0.03, "random_state": 0}
ATTACK = {"epsilons": [0.05], "corruptions": {}, "effort": 0.1, "random_state": 0}
FEW = (TEST_IMAGES[:40], TEST_LABELS[:40])


class Returning(nn.Module):
    """The usual small network, which returns `package(features, scores)`."""

    def __init__(self, package, n_outputs=10):
        super().__init__()
        self.layers = mlp(n_outputs)
        self.package = package

    def forward(self, x):
        features = self.layers[:-1](x)
        return self.package(features, self.layers[-1](features))


FORMS = {
    "scores first": lambda features, scores: (scores, features),
    "features first": lambda features, scores: [features, scores],
    "named": lambda features, scores: {"features": features, "logits": scores},
    "oddly named": lambda features, scores: {"embedding": features, "out": scores},
    "with a reconstruction": lambda features, scores: (features.repeat(1, 2), scores, scores.sum()),
    "averaged probabilities": lambda features, scores: (scores.softmax(1) + scores.softmax(1)) / 2,
    "with pixel axes": lambda features, scores: scores[:, :, None, None],
    "squeezed": lambda features, scores: scores.squeeze(),
    "log-probabilities": lambda features, scores: scores.log_softmax(1),
    "probabilities": lambda features, scores: scores.softmax(1),
}


@pytest.fixture(scope="module")
def reference():
    net = mlp()
    history = train_network(net, IMAGES, LABELS, **QUICK)
    assert accuracy(net) > 0.8
    return net, history


@pytest.mark.parametrize("package", FORMS.values(), ids=FORMS)
def test_every_form_of_scores_gives_the_same_training_and_the_same_figures(package, reference):
    plain, expected = reference
    net = Returning(package)
    history = train_network(net, IMAGES, LABELS, **QUICK)
    np.testing.assert_allclose(history.loss, expected.loss, rtol=1e-3)

    net.layers = plain
    np.testing.assert_array_equal(class_confusion(*FEW, model=net), class_confusion(*FEW, model=plain))
    report = evaluate_robustness(net, *FEW, batch_size=39, **ATTACK)  # which leaves a batch of one
    assert report.correct.tolist() == evaluate_robustness(plain, *FEW, batch_size=39, **ATTACK).correct.tolist()
    assert len(run_network(net, FEW[0], batch_size=39)) == 40


@pytest.mark.parametrize("form", ["features first", "named", "with pixel axes", "squeezed"])
def test_a_backbone_may_return_those_forms_too(form):
    net = CodedNetwork(Returning(FORMS[form], 15), HADAMARD)
    expected = coded_mlp()
    for each in (net, expected):
        train_network(each, IMAGES, LABELS, **QUICK)
    assert same_weights(net, expected)
    assert net.predict(TEST_IMAGES[:1]) == expected.predict(TEST_IMAGES[:1])


def test_a_backbone_that_ends_in_a_sigmoid_is_refused():
    with pytest.raises(ValueError, match="ends in a sigmoid"):
        train_network(CodedNetwork(mlp(15).append(nn.Sigmoid()), HADAMARD), IMAGES, LABELS)


def test_an_output_with_no_scores_in_it_is_refused():
    with pytest.raises(ValueError, match="with no scores in it"):
        train_network(Returning(lambda features, scores: "cat"), IMAGES, LABELS)


ONE_OUTPUT = {
    "column": lambda features, score: score,
    "vector": lambda features, score: score[:, 0],
    "probability": lambda features, score: score.sigmoid().squeeze(),
    "clamped probability": lambda features, score: score.sigmoid().clamp(min=1e-30),
}


@pytest.mark.parametrize("package", ONE_OUTPUT.values(), ids=ONE_OUTPUT)
@pytest.mark.parametrize("frozen", [False, True])
def test_one_output_gives_the_figures_of_its_twin_with_two(package, frozen):
    net = Returning(package, 1)
    train_network(net, IMAGES, LABELS % 2, **QUICK)
    net.requires_grad_(not frozen)
    twin = nn.Sequential(net.layers, nn.ZeroPad1d((1, 0)))
    even = TEST_LABELS % 2 == 0
    for images, labels in [(TEST_IMAGES[:60], TEST_LABELS[:60] % 2), (TEST_IMAGES[even][:60], np.zeros(60, int))]:
        report = evaluate_robustness(net, images, labels, **ATTACK)
        assert report.equals(evaluate_robustness(twin, images, labels, **ATTACK))
        assert report.accuracy.iloc[-1] < report.accuracy[0] > 0.8


def enlarged(net, side):
    """`net`, behind layers that make the digits large and coloured."""
    return nn.Sequential(nn.Upsample(side), nn.ConstantPad3d((0, 0, 0, 0, 1, 1), 0.0), net)


def tiny_vit(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, **sizes, **options)
    return transformers.ViTForImageClassification(config)


def distilled_deit():
    sizes = {"img_size": 8, "patch_size": 4, "in_chans": 1, "embed_dim": 24, "depth": 1}
    net = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=10, **sizes)
    net.set_distilled_training(True)  # it then returns two sets of scores in training
    return net


class WithAuxiliaryHead(nn.Module):
    """Has a branch that runs only in training, and that cannot run with the channels last."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 8, 3)
        self.side = nn.Conv2d(8, 10, 3)
        self.head = nn.Linear(288, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        scores = self.head(x.flatten(1))
        return (scores, self.side(x).view(len(x), -1)) if self.training else scores


class WithCriterion(nn.Sequential):
    def loss(self, logits, labels):
        return F.cross_entropy(logits, labels)


class EditsItsInput(nn.Sequential):
    def forward(self, x):
        x -= 0.5
        return super().forward(x)


def holding_a_loss_function():
    net = mlp()
    net.loss = F.cross_entropy
    return net


BUILDERS = {
    "transformers": lambda: tiny_vit(num_labels=10),
    "timm": distilled_deit,
    "auxiliary head": WithAuxiliaryHead,
    "loss of scores": lambda: WithCriterion(*mlp()),
    "loss function": holding_a_loss_function,
    "in place": lambda: EditsItsInput(*mlp()),
    "lazy": lambda: nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(10)),
    "double": lambda: mlp().double(),
    "bfloat16": lambda: small_cnn().bfloat16(),
    "half": lambda: mlp().half(),
    "TorchScript": lambda: torch.jit.script(mlp()),
    "weight norm": lambda: mlp().insert(0, nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 1, 3, padding=1))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_however_it_is_built_it_learns_and_can_be_attacked(build, tmp_path):
    with seeded(0):
        net = build()
    dtype = next(net.parameters()).dtype
    images = IMAGES.copy()
    options = {"epochs": 4, "batch_size": 64, "learning_rate": 0.01, "random_state": 0}
    train_network(
        net, images, WORDS[LABELS], validation=(images, WORDS[LABELS]), checkpoint=tmp_path / "run", **options
    )

    few = (images[:40], WORDS[LABELS[:40]])
    report = evaluate_robustness(net, *few, **ATTACK | {"epsilons": [0.2]})
    assert report.accuracy[0] > 0.5 > report.accuracy.iloc[-1]
    assert (net.classes[run_network(net, few[0]).argmax(1)] == few[1]).mean() == report.accuracy[0]
    assert next(net.parameters()).dtype == dtype
    np.testing.assert_array_equal(images, IMAGES)


def test_googlenet_trains_though_it_returns_a_tuple():
    with seeded(0):
        googlenet = torchvision.models.googlenet(num_classes=10, init_weights=False)
    history = train_network(enlarged(googlenet, 32), IMAGES[:16], LABELS[:16], epochs=6, random_state=0)
    assert history.loss.iloc[-1] < history.loss.iloc[0]


def test_a_transformers_model_keeps_the_classes_of_its_configuration():
    with seeded(0):
        net = tiny_vit(id2label=dict(enumerate(WORDS.tolist())))
    train_network(net, IMAGES, WORDS[LABELS], epochs=4, batch_size=64, learning_rate=0.01, random_state=0)
    assert accuracy(net) > 0.5
    assert plot_features(net, *FEW).collections and plot_gallery(net, *FEW, n_images=1).images


@pytest.mark.parametrize("in_eval_mode", [True, False])
def test_a_frozen_backbone_stays_frozen_in_every_run(in_eval_mode):
    backbone = small_cnn()[:-1].requires_grad_(False).train(not in_eval_mode)
    before = copy.deepcopy(backbone)
    net = nn.Sequential(backbone, nn.BatchNorm1d(128), nn.Linear(128, 10))
    for _ in range(2):
        history = train_network(net, IMAGES[:300], LABELS[:300], **QUICK)
    assert same_weights(backbone, before)
    assert net[1].num_batches_tracked > 0 and history.loss.iloc[-1] < 1


def test_frozen_running_averages_stay_frozen_but_a_loaded_network_trains_whole():
    net = small_cnn()
    net[1].eval()
    train_network(net, IMAGES[:100], LABELS[:100], epochs=1)
    assert net[1].num_batches_tracked == 0 and net[4].num_batches_tracked == 1

    loaded = small_cnn().eval()
    cut_and_extended = nn.Sequential(*loaded[:-1], nn.Linear(128, 10))
    train_network(cut_and_extended, IMAGES[:100], LABELS[:100], epochs=1)
    assert loaded[1].num_batches_tracked == 1


CALLS = {
    "predict": lambda net: net.predict(TEST_IMAGES[:32]),
    "run_network": lambda net: run_network(net, TEST_IMAGES),
    "class_confusion": lambda net: class_confusion(*FEW, model=net),
    "evaluate_robustness": lambda net: evaluate_robustness(net, torch.tensor(FEW[0]), FEW[1], **ATTACK),
    "plot_gallery": lambda net: plot_gallery(net, *FEW, n_images=1),
    "train_network": lambda net: train_network(net, torch.tensor(FEW[0]), FEW[1], epochs=1),
    "add_ecoc_head": lambda net: add_ecoc_head(net, *FEW, head=DeepECOCClassifier(epochs=1, n_layers=1)),
}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, nullcontext])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_leaves_the_network_trainable_under_every_autograd_mode(mode, call):
    with mode():
        net = CodedNetwork(small_cnn(n_outputs=15), HADAMARD)
        before = (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        call(net)
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == before
    assert not any(tensor.is_inference() for tensor in [*net.parameters(), *net.buffers()])
    net.train().loss(torch.tensor(FEW[0]), torch.tensor(FEW[1])).backward()
    assert all(parameter.grad.any() for parameter in net.parameters())


def test_autoencoders_train_under_inference_mode():
    with torch.inference_mode():
        errors = class_confusion(IMAGES[:200], LABELS[:200], random_state=0)
    assert (errors.argmin(axis=1) == np.arange(10)).mean() > 0.8


def test_seeded_fits_in_two_threads_give_the_serial_results():
    def fit(seed):
        model = DeepECOCClassifier(epochs=4, n_layers=2, random_state=seed).fit(IMAGES[:300], LABELS[:300])
        net = small_cnn()
        train_network(net, IMAGES[:300], LABELS[:300], epochs=3, random_state=seed)
        return np.hstack([model.predict_proba(TEST_IMAGES), run_network(net, TEST_IMAGES)])

    state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(fit, [0, 0])), [fit(0)] * 2)
    assert torch.equal(torch.get_rng_state(), state)


def test_threads_share_a_network_and_leave_it_as_it_was():
    net = CodedNetwork(small_cnn(n_outputs=15), HADAMARD)  # in training mode, with dropout
    expected = net.predict(TEST_IMAGES[:64])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(net.predict, [TEST_IMAGES[:64]] * 60))
    np.testing.assert_array_equal(results, [expected] * 60)
    assert all(module.training for module in net.modules())
    assert all(parameter.is_contiguous() for parameter in net.parameters())


def test_a_batch_of_one_class_is_not_always_right():
    net = Returning(lambda features, score: score * 0 + 1, 1)  # always says class 1
    assert clean_accuracy(net, TEST_IMAGES[:5], [0] * 5) == 0


class SoftmaxInEvaluation(nn.Sequential):
    def forward(self, x):
        scores = super().forward(x)
        return scores if self.training else scores.softmax(1)


def test_a_softmax_that_is_applied_only_in_evaluation(reference):
    net = SoftmaxInEvaluation(*mlp())
    train_network(net, IMAGES, LABELS, **QUICK)
    assert same_weights(net, reference[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_sigmoid_is_seen():
    net = mlp(1).append(nn.Sigmoid())
    train_network(net, IMAGES, LABELS % 2, **QUICK)
    assert clean_accuracy(torch.jit.script(net), TEST_IMAGES, TEST_LABELS % 2) > 0.8


def test_a_network_that_was_made_in_inference_mode_can_be_evaluated(reference):
    with torch.inference_mode():
        net = copy.deepcopy(reference[0])
    assert clean_accuracy(net, TEST_IMAGES, TEST_LABELS) == accuracy(reference[0])


@pytest.mark.parametrize(
    ("loss", "is_used"),
    [(lambda x, y, **options: 1 / 0, True), (lambda input, target: 1 / 0, False), (lambda batch: 1 / 0, False)],
)
def test_only_a_loss_of_inputs_and_labels_is_used(loss, is_used):
    net = mlp()
    net.loss = loss
    with pytest.raises(ZeroDivisionError) if is_used else nullcontext():
        assert len(train_network(net, *FEW, epochs=1)) == 1


def test_a_wrapper_with_something_to_learn_learns_it():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.coded = coded_mlp()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.coded(x) / self.temperature

    net = Tempered()
    train_network(net, *FEW, epochs=2)
    assert net.temperature != 1


def test_frozen_running_averages_stay_frozen_in_a_second_run_until_they_are_released():
    net = small_cnn()
    net[1].eval()
    for _ in range(2):
        train_network(net, *FEW, epochs=1)
    assert net[1].num_batches_tracked == 0
    train_network(net.train(), *FEW, epochs=1)
    assert net[1].num_batches_tracked == 1


def test_a_backbone_that_is_run_without_gradients_stays_as_it_is():
    class Probe(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                features = self[0](x)
            return self[1](features)

    backbone = small_cnn()[:-1].eval()
    train_network(Probe(backbone, nn.Linear(128, 10)), *FEW, epochs=1)
    assert same_weights(backbone, small_cnn()[:-1])


def test_a_transformers_model_saves_the_names_that_it_was_trained_on():
    net = tiny_vit(num_labels=2)
    train_network(net, FEW[0], np.array(["odd", "even"])[FEW[1] % 2], epochs=1)
    assert net.config.id2label == {0: "even", 1: "odd"}


def test_evaluating_a_teacher_while_a_student_learns_from_it_does_not_deadlock():
    teacher = mlp()
    student = mlp(seed=1)
    student.loss = lambda x, labels: F.mse_loss(student(x), run_network(teacher, x))
    jobs = [
        lambda: train_network(student, IMAGES, LABELS, epochs=5),
        lambda: [clean_accuracy(teacher, *FEW) for _ in range(20)],
    ]
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(timeout=30)
    assert not any(thread.is_alive() for thread in threads)
    assert not same_weights(student, mlp(seed=1))
