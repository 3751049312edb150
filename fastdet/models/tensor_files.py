"""Reading and writing files of named tensors. Nothing is unpickled beyond `weights_only=True`."""

import argparse
import json
import pickle
from collections.abc import Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.serialization import get_safe_globals, safe_globals

from fastdet.errors import FastdetError
from fastdet.files import atomic_write

FORMAT_VERSION = 2
_METADATA_KEY = "fastdet"
# Training scripts save their arguments and best score beside the weights. These types only hold values.
_PLAIN_VALUES: list[Any] = [
    argparse.Namespace,
    SimpleNamespace,
    *((PurePath, f"pathlib{part}.{system}Path") for part in ("", "._local") for system in ("Posix", "Windows")),
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]


class TensorFile(NamedTuple):
    tensors: dict[str, Tensor]
    description: dict[str, Any] | None  # None in files that other programs wrote


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    """Write a safetensors file atomically, with `description` and the format version as JSON in its header."""
    metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **description}, default=_as_json)}
    packed, storages = {}, set()
    for name, tensor in tensors.items():
        own = tensor.detach().contiguous().cpu()
        storage = own.untyped_storage().data_ptr()
        packed[name] = own.clone() if storage in storages else own  # safetensors refuses tied weights, as CoaT has
        storages.add(storage)
    with atomic_write(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        try:
            save_file(packed, temporary, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary.chmod(usual_mode)  # safetensors makes files that only their owner can read


def read_tensors(path: Path, *, header_only: bool = False) -> TensorFile:
    """Read a safetensors file or a PyTorch checkpoint, whatever its suffix. `header_only` skips the tensors."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # a 64-bit length, then the JSON header
        if is_safetensors:
            return _read_safetensors(path, header_only)
        return TensorFile({} if header_only else _read_checkpoint(path), None)
    except OSError as error:
        raise FastdetError(f"Cannot read {path}: {error.strerror or error}") from error


def check_finite(tensors: Mapping[str, Tensor], source: object) -> None:
    """One NaN spreads to every score, and the model then finds nothing without a word."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all() or (name.endswith("running_var") and (tensor < 0).any()):
            kind = "a negative variance" if tensor.isfinite().all() else "NaN or infinity"
            raise FastdetError(f"{source} has {kind} in {name}: its training diverged, or it is damaged")


def download_weights_error(name: str, error: Exception) -> FastdetError:
    return FastdetError(
        f"Cannot get the pretrained weights of {name} from huggingface.co ({type(error).__name__}: "
        f"{str(error).strip().partition(chr(10))[0]}). Connect to the network once, give a copy of the file with "
        "--weights, or train from scratch with --no-pretrained."
    )


def brief(error: Exception) -> str:
    """Why weights did not load, in one line: PyTorch lists every key."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as tensors, and numpy's arrays and numbers have
        raise FastdetError(f"Cannot save a {type(value).__name__} with a model: only JSON values can be")
    return value.tolist()


def _unwrapped(name: str) -> str:
    """A tensor's name without what `torch.compile` and the data-parallel wrappers add to it."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def _damaged(path: Path) -> FastdetError:
    return FastdetError(f"{path} is truncated, damaged or not a weights file")


def _read_safetensors(path: Path, header_only: bool) -> TensorFile:
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            description = None if text is None else json.loads(text)
            if description is not None and description["format_version"] > FORMAT_VERSION:
                raise FastdetError(
                    f"{path} has format version {description['format_version']}, but this fastdet reads up to "
                    f"{FORMAT_VERSION}. Upgrade fastdet."
                )
            names = [] if header_only else file.keys()
            return TensorFile({_unwrapped(name): file.get_tensor(name) for name in names}, description)
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(path) from error


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    try:
        allowed = [kind for kind in _PLAIN_VALUES if kind not in get_safe_globals()]  # leaves the user's own in place
        with path.open("rb") as file, safe_globals(allowed):  # given a path, torch would go by the suffix
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FastdetError(
            f"{path} is truncated, is not a weights file, or holds Python objects, which are never loaded because "
            "they can run code. In the last case, save the model's state_dict() alone."
        ) from error
    except Exception as error:  # a cut file fails wherever the zip or pickle reader happens to be
        raise _damaged(path) from error
    for wrapper in ("model", "state_dict", "model_state_dict"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict):
        raise _damaged(path)
    return {_unwrapped(str(key)): value for key, value in content.items() if isinstance(value, Tensor)}
