"""A pretend CUDA or MPS device, so that device mistakes fail on a machine with no GPU.

    with pretend_gpu("cuda") as gpu:
        train_network(net, images, labels)
    gpu.n_operations, gpu.waits

All arithmetic runs on the CPU. A mark on a tensor's storage says that it is "on the device", and every torch call is
held to the real rules. It cannot show CUDA graphs, autocast or the behaviour of real kernels: checks/gpu.py does.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ecoc_lit.nets.steps import Step

# The host needs a value, or the size of the result, so it waits for the device to finish.
WAITING_CALLS = {"item", "tolist", "equal", "allclose", "nonzero", "unique", "masked_select", "bincount"}
WAITING_CALLS |= {"__bool__", "__int__", "__float__", "__index__", "__format__"}
# These may take tensors from both sides.
CROSSING_CALLS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "backward", "grad"}
MOVING_CALLS = {"to", "cpu", "cuda", "type_as"}
INDEXING_CALLS = {"__getitem__", "__setitem__"}


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_pretend", False)


class PretendGPU(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.n_operations = 0
        self.waits = []  # the name of each call that made the host wait

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in MOVING_CALLS:
            return self.move(name, args[0], [*args[1:], *kwargs.values()], kwargs.get("non_blocking", False))
        if kwargs.get("device") is not None:
            return self.create(function, args, kwargs)
        if not any(map(is_on_device, tensors_in(args, kwargs))):
            return function(*args, **kwargs)
        if name == "__get__":
            return self.read_attribute(function, args[0])
        return self.compute(function, name, args, kwargs)

    def place(self, result):
        for tensor in tensors_in(result):
            if self.device.type == "mps":
                check_for_mps(tensor)
            tensor.untyped_storage().is_pretend = True
        return result

    def is_ours(self, device):
        kind = torch.device(device).type
        if kind not in ("cpu", "meta", self.device.type):
            raise RuntimeError(f"this machine has no {kind} device")
        return kind == self.device.type

    def read_attribute(self, getter, tensor):
        answers = {"device": self.device, "is_cpu": False, "is_cuda": False, "is_mps": False}
        answers[f"is_{self.device.type}"] = True
        name = getter.__self__.__name__
        return answers[name] if name in answers else self.place(getter(tensor))

    def create(self, function, args, kwargs):
        if self.is_ours(kwargs["device"]):
            result = function(*args, **kwargs | {"device": "cpu"})
            if function in (torch.tensor, torch.as_tensor):
                self.waits.append("copy")
                result = result.clone()  # so that the mark stays off the source
            return self.place(result)
        return function(*args, **kwargs)

    def move(self, name, tensor, options, non_blocking):
        to_device = {"cpu": False, "cuda": True}.get(name, is_on_device(tensor))
        dtype = tensor.dtype
        layout = torch.preserve_format
        for option in options:
            if isinstance(option, Tensor):
                to_device = is_on_device(option)
                dtype = option.dtype
            elif isinstance(option, torch.dtype):
                dtype = option
            elif isinstance(option, torch.memory_format):
                layout = option
            elif isinstance(option, str | torch.device):
                if torch.device(option).type == "meta":
                    return tensor.to("meta")
                to_device = self.is_ours(option)
        crosses = to_device != is_on_device(tensor)
        if crosses and not non_blocking:
            self.waits.append("copy")
        must_copy = crosses or (any(option is True for option in options) and not non_blocking)
        result = tensor.to(dtype=dtype, memory_format=layout, copy=must_copy)
        return self.place(result) if to_device else result

    def compute(self, function, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if name in INDEXING_CALLS:
            self.check_indices(args[0], tensors_in(args[1]))
        elif name not in CROSSING_CALLS:
            check_one_device(name, tensors_in(args, kwargs))
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"expected a generator on {self.device}, but found one on the CPU")
        if name in WAITING_CALLS:
            self.waits.append(name)
        self.n_operations += 1
        result = function(*args, **kwargs)
        stays_on_host = name in ("copy_", "__getitem__") and not is_on_device(args[0])
        return result if stays_on_host else self.place(result)

    def check_indices(self, tensor, indices):
        if not is_on_device(tensor) and any(is_on_device(index) and index.ndim for index in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        if any(index.dtype == torch.bool for index in indices):
            self.waits.append("mask")


def check_one_device(name, tensors):
    if any(tensor.ndim and not is_on_device(tensor) for tensor in tensors):  # a scalar may stay on the CPU
        raise RuntimeError(f"expected all tensors to be on the same device, in {name}")


def check_for_mps(tensor):
    if tensor.dtype == torch.float64:
        raise TypeError("MPS does not support float64")


@contextmanager
def pretend_gpu(kind):
    """For this block, torch reports one accelerator of this kind, "cuda" or "mps"."""

    def current_accelerator(check_available=False):
        return torch.device(kind) if check_available else None  # without the check, torch goes on to call the driver

    def ignore(*args, **kwargs):
        return None

    backend = getattr(torch, kind)
    stand_ins = [
        (torch.accelerator, "current_accelerator", current_accelerator),
        (torch.accelerator, "device_count", lambda: 1),
        (torch.accelerator, "device_index", lambda index: nullcontext()),
        (torch.accelerator, "current_stream", lambda: SimpleNamespace(is_capturing=lambda: False)),
        (backend, "get_rng_state", ignore),  # the CPU's generator serves both sides
        (backend, "set_rng_state", ignore),
        (backend, "manual_seed", ignore),
        (torch.cuda, "mem_get_info", lambda device=None: (2**33, 2**33)),
        (torch.cuda, "get_device_name", lambda device=None: "a pretend GPU"),
        (torch.cuda, "is_bf16_supported", lambda **options: False),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        stack.enter_context(mock.patch("ecoc_lit.nets.training.RecordedStep", Step))  # there is nothing to record on
        yield stack.enter_context(PretendGPU(kind))
