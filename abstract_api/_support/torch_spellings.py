"""Errors that tell someone who comes from torch how we spell what they wrote."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NoReturn

from abstract_api.errors import ArgumentError

_GRADIENTS = "ab.grad(f)(x), which needs no flag on x"
_FUNCTIONS = {
    "bmm mm": "ab.matmul",
    "cat concatenate": "ab.concat",
    "chunk": "ab.split",
    "clamp": "ab.clip",
    "clone": "x.copy()",
    "cumprod": "ab.cumulative_prod",
    "cumsum": "ab.cumulative_sum",
    "detach": "ab.stop_gradient(x)",
    "dot": "x @ y",
    "ravel": "x.flatten()",
    "gather": "ab.take_along_axis",
    "index_add index_add_ scatter_add scatter_add_": "x.at[index].add(values)",
    "index_select": "ab.take",
    "masked_fill masked_fill_": "ab.where(mask, value, x)",
    "movedim": "ab.moveaxis",
    "norm": "ab.linalg.vector_norm",
    "numel": "x.size",
    "permute": "ab.permute_dims",
    "repeat_interleave": "ab.repeat",
    "scatter scatter_": "x.at[index].set(values)",
    "topk": "ab.top_k",
    "unbind": "ab.unstack",
    "unsqueeze": "ab.expand_dims",
    **{name: f"ab.nn.{name}" for name in ("log_softmax", "relu", "sigmoid", "softmax")},
}
_ONLY_FUNCTIONS = (
    "abs argsort conj cos exp flip log pow round rsqrt sin sort split sqrt square tanh"
)
_METHODS = {
    **_FUNCTIONS,
    "add_ sub_ mul_ div_": "an operator such as x += y",
    "backward grad requires_grad requires_grad_": _GRADIENTS,
    "bool double float half int long bfloat16 type type_as": "x.astype(dtype)",
    "contiguous": "x itself, whose layout never matters",
    "copy_ fill_ zero_": "x[...] = value",
    "cpu cuda to": "x.to_device(device) or x.astype(dtype)",
    "dim": "x.ndim",
    "expand expand_as": "ab.broadcast_to",
    "numpy": "np.asarray(x)",
    "repeat": "ab.tile",
    "t": "x.T",
    "view view_as": "x.reshape",
    **{name: f"ab.{name}(x)" for name in _ONLY_FUNCTIONS.split()},
}
_BY_MODULE = {
    "abstract_api": {
        **_FUNCTIONS,
        "autograd no_grad inference_mode": _GRADIENTS,
        "compile": "ab.jit",
        "device": "ab.context",
        "from_numpy as_tensor tensor": "ab.asarray",
        "jacrev": "ab.jacobian",
        "manual_seed": "ab.random.key(seed)",
        "multinomial": "ab.random.categorical or ab.random.choice",
        "outer": "ab.linalg.outer",
        "rand rand_like": "ab.random.uniform",
        "randint": "ab.random.randint",
        "randn randn_like": "ab.random.normal",
        "randperm": "ab.random.permutation",
        "set_default_dtype": "with ab.default_dtype(dtype)",
        "percentile": "ab.quantile",
        "transpose": "ab.swapaxes for two axes, or ab.permute_dims for all",
        **{name: f"ab.special.{name}" for name in ("digamma", "erfinv", "logit", "xlogy")},
        "lgamma": "ab.special.gammaln",
    },
    "abstract_api.nn": {
        "AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d": "nn.AdaptiveAvgPool",
        "AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d": "nn.AdaptiveMaxPool",
        "AvgPool1d AvgPool2d AvgPool3d": "nn.AvgPool",
        "BatchNorm1d BatchNorm2d BatchNorm3d": "nn.BatchNorm",
        "InstanceNorm1d InstanceNorm2d InstanceNorm3d": "nn.InstanceNorm",
        "MaxPool1d MaxPool2d MaxPool3d": "nn.MaxPool",
        "BCEWithLogitsLoss": "nn.binary_cross_entropy_with_logits",
        "CrossEntropyLoss NLLLoss": "nn.cross_entropy",
        "CTCLoss": "nn.ctc_loss",
        "KLDivLoss": "nn.kl_div",
        "MSELoss": "nn.mse_loss",
        "ModuleDict ModuleList ParameterList": "a plain dict or list in a field",
        "MultiheadAttention": "nn.MultiHeadAttention",
        "Parameter": "a plain tensor in a field",
        "Upsample": "nn.interpolate",
        "conv1d conv2d conv3d": "nn.conv",
        "functional": "nn itself, as in nn.relu",
        "scaled_dot_product_attention": "nn.attention",
        "Tanh": "the function ab.tanh",
        **{
            name: f"the function nn.{name.lower()}"
            for name in ("GELU", "ReLU", "SiLU", "Sigmoid", "Softmax")
        },
    },
    "abstract_api.optim": {
        "lr_scheduler": "a schedule, such as optim.cosine_schedule",
        **{
            name: f"optim.{name.lower()}"
            for name in ("Adam", "AdamW", "LBFGS", "Muon", "RMSprop", "SGD")
        },
    },
}
_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "unbiased": "correction"}


def no_such_name(module: str, name: str) -> NoReturn:
    """What a public module's `__getattr__` raises."""
    ours = [
        f". Use {v}." for names, v in _BY_MODULE.get(module, {}).items() if name in names.split()
    ]
    raise AttributeError(f"module {module!r} has no attribute {name!r}{''.join(ours)}")


def explain_spellings(package: dict[str, Any]) -> None:
    """Give a public package's globals the errors for torch's names and keywords."""
    package.update(naming_axis(package))
    package["__getattr__"] = functools.partial(no_such_name, package["__name__"])


class _Missing:
    """An attribute that only raises. A `__getattr__` would slow down all the others."""

    def __init__(self, name: str, ours: str) -> None:
        self._message = f"a Tensor has no attribute {name!r}. Use {ours}."

    def __get__(self, instance: object, owner: object = None) -> NoReturn:
        raise AttributeError(self._message)


class TorchMethods:
    """A base of `Tensor`, with a `_Missing` for each method of torch's that it lacks."""

    __slots__ = ()

    def __dir__(self) -> list[str]:
        missing = {name for name, value in vars(TorchMethods).items() if type(value) is _Missing}
        return [name for name in super().__dir__() if name not in missing]


for _names, _ours in _METHODS.items():
    for _name in _names.split():
        setattr(TorchMethods, _name, _Missing(_name, _ours))


def naming_axis(names: Mapping[str, Any]) -> dict[str, Any]:
    """The functions among `names` that take an `axis`, made to say so when they get a `dim`."""
    return {
        name: _naming_axis(f)
        for name, f in names.items()
        if type(f) is FunctionType
        and "axis"
        in f.__code__.co_varnames[: f.__code__.co_argcount + f.__code__.co_kwonlyargcount]
    }


@functools.cache  # A function that two modules export stays one object.
def _naming_axis(f: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return f(*args, **kwargs)
        except TypeError:
            if wrong := [f"`{k}` is `{ours}`" for k, ours in _KEYWORDS.items() if k in kwargs]:
                raise ArgumentError(f"{f.__name__}: torch's {' and '.join(wrong)} here") from None
            raise

    if f.__globals__.get(f.__name__) is f:  # Old pickles name it in its own module.
        f.__globals__[f.__name__] = call
    return call
