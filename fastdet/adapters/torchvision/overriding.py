"""How a subclass takes over methods of a torchvision module, and notices code that it would wrongly bypass."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import nn

from fastdet.adapters.checks import UnsupportedModelError, require_inherited


class Accelerated(nn.Module):
    """The first base of a class whose second is torchvision's. Each public method replaces the one of its name."""

    host: ClassVar[type[nn.Module]]
    replaced: ClassVar[list[str]]
    work: ClassVar[tuple[str, ...]]  # what the user is told

    def __init_subclass__(cls) -> None:
        if Accelerated not in cls.__bases__:
            return
        cls.host = cls.__bases__[1]
        cls.__annotations__ = cls.host.__annotations__  # for TorchScript
        cls.replaced = [name for name, value in vars(cls).items() if isinstance(value, FunctionType) and name[0] != "_"]
        for name in cls.replaced:
            setattr(cls, name, _unless_exporting(cls, name))

    @staticmethod
    def require_known_parts(module: Any) -> None:
        """Refuse a matcher, coder or loss that is not torchvision's. Each call checks, since they can be set later."""

    @classmethod
    def require_replaceable(cls, module: nn.Module) -> None:
        require_own(module, cls if isinstance(module, cls) else cls.host, *cls.replaced)
        cls.require_known_parts(module)


def _unless_exporting(cls: type[Accelerated], name: str) -> Callable[..., Any]:
    """The class's method, or torchvision's while the model is exported, so that the result runs without fastdet."""
    ours, theirs, is_exporting, require = getattr(cls, name), getattr(cls.host, name), _is_exporting, require_unpatched

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_exporting():
            return theirs(self, *args, **kwargs)
        require(cls.host, name)
        cls.require_known_parts(self)
        return ours(self, *args, **kwargs)

    # TorchScript compiles the source of the wrapped function, but looks its names up in the wrapper's globals.
    # torch.compile counts recompilations by code object, so each method gets its own.
    code, host_globals = method.__code__.replace(co_name=name), vars(sys.modules[cls.host.__module__])
    return functools.wraps(theirs)(FunctionType(code, host_globals, closure=method.__closure__))


def _is_exporting() -> bool:
    # In torch 2.11, torch.compiler.is_exporting() is also true under torch.compile.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def require_own(instance: object, base: type, *methods: str) -> None:
    """Refuse an object unless these methods are the ones that torchvision wrote for `base`."""
    require_inherited(instance, base, *methods)
    require_unpatched(base, *methods)


def require_unpatched(owner: Any, *functions: str) -> None:
    """Refuse a class or Python module of torchvision's in which a user has swapped one of these functions."""
    for name in functions:
        written_in = getattr(getattr(owner, name), "__globals__", {}).get("__name__", "")
        if not written_in.startswith(("torchvision.", "fastdet.")):
            raise UnsupportedModelError(f"{owner.__name__}.{name} is patched, and fastdet would bypass the patch")
