"""Every public name that takes a device, or a tensor, on a pretend CUDA device and a pretend MPS device."""

import inspect

import numpy as np
import pytest
import torch
from networks import HADAMARD, IMAGES, LABELS, WORDS, Pairs, mlp, same_weights, small_cnn
from pretend_gpu import pretend_gpu
from torch import nn
from torch.utils.data import TensorDataset

import ecoc_lit as ec
from ecoc_lit.nets.devices import device_of

X = IMAGES[:100]
Y = LABELS[:100]
ATTACK = {"epsilons": [0.1], "effort": 0.05, "random_state": 0}
SMALL_DEEP = {"epochs": 2, "n_layers": 2, "width": 16, "random_state": 0}


@pytest.fixture(params=["cuda", "mps"])
def gpu(request):
    with pretend_gpu(request.param) as pretend:
        yield pretend


def coded_cnn():
    return ec.CodedNetwork(small_cnn(n_outputs=15), HADAMARD)


def on(device, array):
    return torch.tensor(array).to(device)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: nn.Linear(3, 1)(x), "same device"),
        (lambda x: x.numpy(), "to numpy"),
        (lambda x: np.asarray(x * 2), "to numpy"),
        (lambda x: torch.ones(3)[x.long()], "indices"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    ],
)
def test_control_the_pretend_device_refuses_what_a_real_one_does(gpu, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device=gpu.device))


def test_control_mps_has_no_doubles():
    with pretend_gpu("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(3, device="mps").double()


def test_control_a_network_with_a_tensor_left_on_the_cpu_fails(gpu):
    class Careless(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + torch.zeros(10)

    with pytest.raises(ValueError, match="same device"):
        ec.train_network(Careless(*mlp()), X, Y)


def train(device, folder):
    net = nn.Sequential(ec.Normalize(0.3, 0.4), coded_cnn())
    augment = ec.Augment(shift=1, flip=True, rotate=5, jitter=0.1)
    options = {
        "augment": augment,
        "validation": (X, WORDS[Y]),
        "patience": 5,
        "schedule": "constant",
        "random_state": 0,
    }
    for epochs in (1, 2):
        history = ec.train_network(net, X, WORDS[Y], epochs=epochs, checkpoint=folder / "run", device=device, **options)
    assert device_of(net).type == "cpu"
    return history


def train_adversarially(device, folder):
    options = {"epochs": 2, "attack_steps": 2, "validation": (X[:20], Y[:20]), "device": device, "random_state": 0}
    in_linf = ec.train_network(coded_cnn(), X[:40], Y[:40], adversarial=0.1, **options)
    in_l2 = ec.train_network(mlp(), X[:40], Y[:40], adversarial=0.5, norm="l2", **options)
    return np.stack([in_linf, in_l2])


def deep(device, folder):
    model = ec.DeepECOCClassifier(kernel=["rbf", "linear"], nudge=0.1, denoise=0.1, device=device, **SMALL_DEEP)
    model.fit(X, Y).save(folder / "model")
    many = np.tile(X, (160, 1, 1, 1))  # enough to be predicted on the device
    return ec.DeepECOCClassifier.load(folder / "model").predict_proba(many)[:100]


def head(device, folder):
    net = ec.add_ecoc_head(small_cnn()[:-1], X, Y, head=ec.DeepECOCClassifier(**SMALL_DEEP), device=device)
    return ec.run_network(net, X).softmax(1)


def confusion(device, folder):
    counts = ec.class_confusion(X, Y, model=coded_cnn(), device=device)
    return np.stack([counts, ec.class_confusion(X[:, :, ::2, ::2], Y, device=device, random_state=0)])


def robustness(device, folder):
    return ec.evaluate_robustness(coded_cnn(), X[:40], Y[:40], decoder="top_k", device=device, **ATTACK).accuracy


def comparison(device, folder):
    return ec.compare_robustness(
        {"plain": mlp(), "coded": coded_cnn()}, X[:20], Y[:20], norm="l2", device=device, **ATTACK
    ).accuracy


def experiment(device, folder):
    return ec.reproduce("cifar-lbp", "smoke", folder, n_jobs=1, device=device).accuracy


USES = {
    "train_network": train,
    "train_network adversarially": train_adversarially,
    "run_network": lambda device, folder: ec.run_network(coded_cnn(), X, device),
    "DeepECOCClassifier": deep,
    "add_ecoc_head": head,
    "class_confusion": confusion,
    "evaluate_robustness": robustness,
    "compare_robustness": comparison,
    "reproduce": experiment,
}


def test_every_public_name_with_a_device_is_tried():
    functions = {name: getattr(ec, name) for name in ec.__all__ if not name.endswith("Warning")}
    with_device = {name for name, function in functions.items() if "device" in inspect.signature(function).parameters}
    assert with_device == {use.split()[0] for use in USES}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_auto_uses_the_gpu_and_gives_the_cpus_results(use, tmp_path_factory):
    expected = use("cpu", tmp_path_factory.mktemp("cpu"))
    for kind in ("cuda", "mps"):
        with pretend_gpu(kind) as gpu:
            found = use("auto", tmp_path_factory.mktemp(kind))
        assert gpu.n_operations > 0
        np.testing.assert_allclose(found, expected, atol=0.03, equal_nan=False)


def test_the_cpu_is_used_when_it_is_asked_for(gpu, tmp_path):
    for use in (train, head, robustness):
        use("cpu", tmp_path)
    assert gpu.n_operations == 0


def fitted_svc():
    return ec.IncrementalSVC().fit(X.reshape(100, -1), Y)


TAKING_TENSORS = {
    "train_network": lambda net, x, y: ec.train_network(net, x, y, epochs=1, validation=(x, y), random_state=0),
    "TensorDataset": lambda net, x, y: ec.train_network(net, TensorDataset(x, y), epochs=1, random_state=0),
    "list of labels": lambda net, x, y: ec.class_confusion(x, list(y), model=net),
    "autoencoders": lambda net, x, y: ec.class_confusion(TensorDataset(x[:, :, ::2, ::2], y), random_state=0),
    "estimator's confusion": lambda net, x, y: ec.class_confusion(x, y, model=fitted_svc()),
    "estimator's robustness": lambda net, x, y: ec.evaluate_robustness(fitted_svc(), x, y, random_state=0).accuracy,
    "evaluate_robustness": lambda net, x, y: ec.evaluate_robustness(net, x[:20], y[:20], **ATTACK).accuracy,
    "DeepECOC": lambda net, x, y: ec.DeepECOCClassifier(**SMALL_DEEP).fit(x, y).score(x, y),
    "add_ecoc_head": lambda net, x, y: (
        ec.add_ecoc_head(net, TensorDataset(x, y), head=ec.DeepECOCClassifier(**SMALL_DEEP)).classes
    ),
    "predict": lambda net, x, y: net.predict(x, "xor").cpu(),
    "corrupt": lambda net, x, y: ec.corrupt(x, "blur").cpu(),
    "plot_gallery": lambda net, x, y: ec.plot_gallery(net, x, y, n_images=1).images[0].get_array()[:, :10],
    "plot_bit_errors": lambda net, x, y: [bar.get_height() for bar in ec.plot_bit_errors(net, x, y).patches],
    "plot_features": lambda net, x, y: len(ec.plot_features(net, x[:20], y[:20]).collections),
}


@pytest.mark.parametrize("use", TAKING_TENSORS.values(), ids=TAKING_TENSORS)
def test_a_network_images_and_labels_may_be_on_the_gpu_already(use):
    expected = use(coded_cnn(), on("cpu", X), on("cpu", Y))
    for kind in ("cuda", "mps"):
        with pretend_gpu(kind) as gpu:
            net = coded_cnn().to(gpu.device)
            found = use(net, on(gpu.device, X), on(gpu.device, Y))
            assert device_of(net) == gpu.device
        np.testing.assert_allclose(found, expected, atol=0.03, equal_nan=False)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in USES if name != "reproduce"])  # which also needs OR-Tools
def test_each_use_runs_on_a_real_gpu(name, tmp_path_factory):
    """Its random numbers differ from the CPU's, so test_training.py compares the results of longer runs."""
    expected = USES[name]("cpu", tmp_path_factory.mktemp("cpu"))
    found = USES[name]("cuda", tmp_path_factory.mktemp("cuda"))
    assert np.shape(found) == np.shape(expected)
    assert np.isfinite(np.asarray(found)).all()


@pytest.mark.cuda
@pytest.mark.parametrize("use", TAKING_TENSORS.values(), ids=TAKING_TENSORS)
def test_tensors_may_be_on_a_real_gpu(use):
    expected = use(coded_cnn(), on("cpu", X), on("cpu", Y))
    found = use(coded_cnn().cuda(), on("cuda", X), on("cuda", Y))
    np.testing.assert_allclose(found, expected, rtol=0.1, atol=0.1, equal_nan=False)


@pytest.mark.cuda
def test_a_real_gpu_that_runs_out_of_memory_says_so():
    too_large = nn.Sequential(nn.Upsample(2**19), nn.AdaptiveAvgPool2d(8), mlp())  # a terabyte for each image
    with pytest.raises(torch.OutOfMemoryError, match="device='cpu'"):
        ec.train_network(too_large, X, Y)


def count_waits(kind, train_for):
    """How often the host waits in an epoch of 2 steps, and in one of 10."""
    counts = []
    for batch_size in (50, 10):
        with pretend_gpu(kind) as gpu:
            train_for(batch_size)
        counts.append(len(gpu.waits))
    return counts


def cnn_epoch(batch_size, images=X, labels=Y, augment=None, **options):
    augment = augment or ec.Augment(shift=1, flip=True, rotate=5, jitter=0.1)
    net = nn.Sequential(ec.Normalize(0.3, 0.4), coded_cnn())
    ec.train_network(net, images, labels, epochs=1, batch_size=batch_size, augment=augment, **options)


def adversarial_epoch(batch_size):
    cnn_epoch(batch_size, adversarial=0.5, norm="l2", attack_steps=1)


def deep_epoch(batch_size):
    ec.DeepECOCClassifier(nudge=0.1, denoise=0.1, batch_size=batch_size, **SMALL_DEEP).fit(X, Y)


def streamed_epoch(batch_size):
    cnn_epoch(batch_size, Pairs(X, Y), None)


@pytest.mark.parametrize(
    ("kind", "epoch"),
    [
        ("cuda", cnn_epoch),
        ("mps", cnn_epoch),
        ("cuda", deep_epoch),
        ("mps", deep_epoch),
        ("cuda", streamed_epoch),
        ("cuda", adversarial_epoch),
        ("mps", adversarial_epoch),
    ],
)
def test_a_training_step_does_not_wait_on_the_host(kind, epoch):
    few_steps, many_steps = count_waits(kind, epoch)
    assert few_steps == many_steps > 0


@pytest.mark.cuda
@pytest.mark.parametrize("epoch", [cnn_epoch, deep_epoch, streamed_epoch, adversarial_epoch])
def test_nor_does_it_on_a_real_gpu(epoch):
    counts = []
    for batch_size in (10, 10, 5):  # the first run also sets the libraries up
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as waits:
                epoch(batch_size)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        counts.append(len(waits))
    assert counts[1] == counts[2]


def test_control_a_step_that_reads_a_value_is_counted():
    def peek(batch):
        return batch / batch.max().item()

    few_steps, many_steps = count_waits("cuda", lambda batch_size: cnn_epoch(batch_size, augment=peek))
    assert many_steps == few_steps + 8


@pytest.mark.parametrize(("kind", "is_contiguous"), [("cuda", False), ("mps", True)])
def test_only_cuda_puts_the_channels_last(kind, is_contiguous):
    net = small_cnn()
    seen = []
    net[4].register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].is_contiguous()))
    with pretend_gpu(kind):
        ec.train_network(net, X, Y, epochs=1)
        ec.run_network(net, X, "auto")
    assert seen[-1] == is_contiguous
    assert all(seen) == is_contiguous


FAILURES = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB"),
    torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device"),
    RuntimeError("MPS backend out of memory"),
]


@pytest.mark.parametrize("failure", FAILURES, ids=["memory", "old card", "MPS memory"])
@pytest.mark.parametrize("use", [ec.train_network, ec.evaluate_robustness])
@pytest.mark.parametrize("largest_batch", [0, 2])
def test_a_device_failure_is_blamed_on_the_device(failure, use, largest_batch):
    def fail(layer, inputs):
        if len(inputs[0]) > largest_batch:
            raise type(failure)(str(failure))

    net = mlp()
    net[1].register_forward_pre_hook(fail)
    with pretend_gpu("cuda"):
        with pytest.raises(type(failure), match=f"(?s){failure}.*device='cpu'"):
            use(net, X, Y)
        assert device_of(net).type == "cpu"
    assert same_weights(net, mlp())
