"""Whether a call is plain eager PyTorch, or something is watching or transforming it.

No tracer is named here. The test lists what plain eager looks like, so one that does not exist yet fails it too.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

# TorchScript compiles only the branch that this guards.
is_scripting: Callable[[], bool] = torch.jit.is_scripting  # type: ignore[attr-defined]

Function = TypeVar("Function", bound=Callable[..., Any])

_functorch: Any = torch._C._functorch
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, float, int, bool, str, type(None)})

# A tracer, transform or mode works by adding its dispatch key to the thread's set, of which torch has no public view.
_active_keys = torch._C._dispatch_tls_local_include_set
_keys: Any = torch._C.DispatchKey
_PLAIN_KEYS: Any = torch._C.DispatchKeySet(_keys.BackendSelect).add(_keys.ADInplaceOrView)
_OTHER_KEYS: int = ~_PLAIN_KEYS.raw_repr()


def is_plain_eager(arguments: tuple[Any, ...]) -> bool:
    if is_compiling() or _active_keys().raw_repr() & _OTHER_KEYS or has_torch_function(arguments):
        return False
    return _PLAIN_TYPES.issuperset(map(type, arguments))


def has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values. A subclass has them, unless it takes over dispatch."""
    return (
        not is_compiling()
        and not _active_keys().raw_repr() & _OTHER_KEYS
        and getattr(type(tensor), "__torch_dispatch__", None) is Tensor.__torch_dispatch__
    )


def is_under_func_grad() -> bool:
    """Whether `torch.func.grad`, `vjp` or `jacrev` is at work, perhaps with other transforms inside it."""
    if is_compiling():
        return False
    return any(level.key() == _functorch.TransformType.Grad for level in _functorch.get_interpreter_stack() or ())


def never_compiled_alone(function: Function) -> Function:
    """Where `torch.compile` breaks its graph to run this function, it leaves all that the function calls alone.

    Otherwise it would compile the pieces of a kernel's Python, and change their rounding. `torch.compiler.disable`
    would also stop it from tracing through the function, slow every call, and import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_exporting_onnx() -> bool:
    # The first test spares every other caller the import of torch.onnx.
    return (is_compiling() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()  # type: ignore[attr-defined, no-untyped-call]


def quiet_tracer() -> AbstractContextManager[None]:
    """The older ONNX exporter remarks on every size that is compared and every constant that is made."""
    remark: Any = torch.jit.TracerWarning  # type: ignore[attr-defined]
    return warnings.catch_warnings(action="ignore", category=remark)
