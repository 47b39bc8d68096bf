"""Pretend cards on a CPU, which refuse what real ones would: a tensor on the wrong device.

A storage is marked when it is made on a card or copied there. Streams, capture and flash attention are not modelled.
"""

import contextlib
from contextvars import ContextVar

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


def _place(place):
    if isinstance(place, torch.Tensor):
        return getattr(place.untyped_storage(), "card", HOST)
    device = torch.device(place)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else HOST


def _marked(result, place):
    for tensor in _tensors(result) if place != HOST else ():
        tensor.untyped_storage().card = place
    return result


def _moved(tensor, *targets, device=None, **options):
    """`Tensor.to`, whose target may be a device, a type, both, or another tensor."""
    places = [target for target in (*targets, device) if isinstance(target, str | torch.device | torch.Tensor)]
    types = [getattr(target, "dtype", target) for target in targets if isinstance(target, torch.dtype | torch.Tensor)]
    there = _place(places[0] if places else tensor)
    return _marked(
        tensor.to(*types, **options | {"copy": options.get("copy", False) or there != _place(tensor)}), there
    )


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            return _place(args[0]) if function.__self__.__name__ == "device" else _place(args[0]) == HOST
        if name in ("to", "cpu"):
            return _moved(*args, *[HOST] * (name == "cpu"), **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if function is not torch.device and (place := kwargs.get("device")) is not None:
            if _place(place) == HOST:
                return function(*args, **kwargs)
            return _marked(function(*args, **kwargs | {"device": HOST}).clone(), _place(place))

        given = _tensors(args, kwargs)
        there = next((_place(tensor) for tensor in given if _place(tensor) != HOST), HOST)
        if there == HOST or name == "copy_":
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and _place(args[0]) != HOST:
            given = [*_tensors(args[2:]), *(index for index in _tensors(args[1]) if _place(index) != HOST)]
        strays = [tensor for tensor in given if _place(tensor) != there and (tensor.dim() or _place(tensor) != HOST)]
        copies_in = name == "__setitem__" and not _tensors(args[1])
        if name in ("numpy", "__array__") or (strays and not copies_in):
            raise WrongDeviceError(f"{name} mixes {there} with another device")
        return function(*args, **kwargs) if name == "__setitem__" else _marked(function(*args, **kwargs), there)


@contextlib.contextmanager
def installed(monkeypatch, free=(2**32,)):
    """There is a card for each number of free bytes."""
    launch, run, current = InterpretedFunction.run, Engine._run, ContextVar("card", default=CARD)

    def launch_on_card(kernel, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            if any(_place(tensor) != current.get() for tensor in _tensors(args, kwargs)):
                raise WrongDeviceError(f"{kernel.fn.__name__} was given a tensor that is not on {current.get()}")
            return launch(kernel, *args, **kwargs)

    def run_with_card(*args):  # a mode belongs to one thread
        with SecondDevice():
            run(*args)

    @contextlib.contextmanager
    def using(device):
        token = current.set(_place(device))
        try:
            yield
        finally:
            current.reset(token)

    monkeypatch.setattr(InterpretedFunction, "run", launch_on_card)
    monkeypatch.setattr(Engine, "_run", run_with_card)
    monkeypatch.setattr(card, "_cuda_card", lambda device: card.HOST)
    for name, stand_in in {
        "device_count": lambda: len(free),
        "get_device_name": lambda device: "pretend card",
        "set_device": lambda device: current.set(_place(device)),
        "device": using,
        "mem_get_info": lambda device: (free[device.index], free[device.index]),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with SecondDevice():
        yield
