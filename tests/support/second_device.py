"""A pretend `cuda:0` on a CPU, which refuses what a card would: a tensor on the wrong device.

A storage is marked when it is made on the card or copied there. Streams, capture and flash attention are not modelled.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from cogmill.engine.loop import Engine
from cogmill.kernels import card

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")


class WrongDeviceError(BaseException):
    """Not an Exception, so that the check of the kernels cannot take it for a compiler's failure."""


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _on_card(tensor):
    return hasattr(tensor.untyped_storage(), "on_card")


def _marked(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().on_card = True
    return result


def _is_card(place):
    return _on_card(place) if isinstance(place, torch.Tensor) else torch.device(place).type == "cuda"


def _moved(tensor, *targets, device=None, **options):
    """`Tensor.to`, whose target may be a device, a type, both, or another tensor."""
    places = [target for target in (*targets, device) if isinstance(target, str | torch.device | torch.Tensor)]
    types = [getattr(target, "dtype", target) for target in targets if isinstance(target, torch.dtype | torch.Tensor)]
    there = _is_card(places[0] if places else tensor)
    result = tensor.to(*types, **options | {"copy": options.get("copy", False) or there != _on_card(tensor)})
    return _marked(result) if there else result


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            place = CARD if _on_card(args[0]) else HOST
            return place if function.__self__.__name__ == "device" else place == HOST
        if name in ("to", "cpu"):
            return _moved(*args, *[HOST] * (name == "cpu"), **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if function is not torch.device and (place := kwargs.get("device")) is not None:
            if not _is_card(place):
                return function(*args, **kwargs)
            return _marked(function(*args, **kwargs | {"device": HOST}).clone())

        given = _tensors(args, kwargs)
        if not any(map(_on_card, given)) or name == "copy_":
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and _on_card(args[0]):
            given = _tensors(args[2:])  # an index may be on the host
        if name in ("numpy", "__array__") or any(tensor.dim() and not _on_card(tensor) for tensor in given):
            copies_in = name == "__setitem__" and not _tensors(args[1])
            if not copies_in:
                raise WrongDeviceError(f"{name} mixes the card and the host")
        return _marked(function(*args, **kwargs))


@contextlib.contextmanager
def installed(monkeypatch):
    launch, run = InterpretedFunction.run, Engine._run

    def launch_on_card(kernel, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            if not all(map(_on_card, _tensors(args, kwargs))):
                raise WrongDeviceError(f"{kernel.fn.__name__} was given a tensor on the host")
            return launch(kernel, *args, **kwargs)

    def run_with_card(*args):  # a mode belongs to one thread
        with SecondDevice():
            run(*args)

    monkeypatch.setattr(InterpretedFunction, "run", launch_on_card)
    monkeypatch.setattr(Engine, "_run", run_with_card)
    monkeypatch.setattr(card, "_cuda_card", lambda device: card.HOST)
    for name, stand_in in {
        "device_count": lambda: 1,
        "get_device_name": lambda device: "pretend card",
        "set_device": lambda device: None,
        "device": lambda device: contextlib.nullcontext(),
        "mem_get_info": lambda device: (2**32, 2**32),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with SecondDevice():
        yield
