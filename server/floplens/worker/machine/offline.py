"""Lets code that loads pretrained weights or parses a command line run with neither."""

import argparse
import importlib
import os
import sys
from typing import Any

import torch
from torch import nn

from floplens.worker.machine import modes
from floplens.worker.machine.files import READ, REPLACE, disk
from floplens.worker.tracing import private
from floplens.worker.tracing.simulation import current


class NoWeights(dict[Any, Any]):
    """A checkpoint that was not read. Whatever is taken out of it is another."""

    def __missing__(self, key: Any) -> "NoWeights":
        return NoWeights()

    def pop(self, *args: Any) -> "NoWeights":
        return NoWeights()

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "state_dict":
            return NoWeights
        raise FileNotFoundError(f"the code needs `{name}` of something in a checkpoint that is not here")


def no_weights(original: Any, *args: Any, **kwargs: Any) -> NoWeights:
    return NoWeights()


def load_nothing(original: Any, *args: Any, **kwargs: Any) -> Any:
    return nn.modules.module._IncompatibleKeys([], [])


def shapes_of_checkpoint(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    path = disk.path(_name_of(f), READ)
    if path in disk.saved:
        return disk.saved[path]
    if isinstance(f, (str, os.PathLike)) and not os.path.exists(f := path):
        return NoWeights()
    simulation = current.simulation
    if simulation is None or not private.is_tracing():
        return original(f, "cpu", weights_only=kwargs.get("weights_only"))

    def filled(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return value._apply(simulation.phantom_like)
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(filled, value))
        return simulation.phantom_like(value) if isinstance(value, torch.Tensor) else value

    with modes.suspended():
        return filled(original(f, "meta", weights_only=kwargs.get("weights_only")))


def keep_in_memory(original: Any, saved: Any, *args: Any, **kwargs: Any) -> Any:
    """For the functions that save weights. The file is left empty, and loading it gives `saved` back."""
    file = args[0] if args else kwargs.get("f", kwargs.get("filename"))
    path = disk.path(_name_of(file), REPLACE)
    if not disk.is_copy(path):
        return original(saved, *args, **kwargs)
    open(path, "wb").close()
    disk.saved[path] = saved
    return None


def _name_of(file: Any) -> Any:
    return file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)


def audited_spawn(original: Any, *args: Any) -> Any:
    sys.audit("os.spawn", *args)
    return original(*args)


def from_hub(original: Any, repo_or_dir: str, model: str, *args: Any, **kwargs: Any) -> Any:
    if repo_or_dir.partition(":")[0] != "pytorch/vision":
        return original(repo_or_dir, model, *args, **kwargs)
    options = {
        k: v for k, v in kwargs.items() if k not in ("source", "trust_repo", "force_reload", "verbose")
    }
    return importlib.import_module("torchvision.models").get_model_builder(model)(*args, **options)


def default_arguments(
    original: Any, parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None
) -> Any:
    """What the command line would give with no arguments, even if some are required."""
    if args:
        return original(parser, args, namespace)
    namespace = namespace or argparse.Namespace()
    for action in parser._actions:
        if argparse.SUPPRESS not in (action.dest, action.default) and not hasattr(namespace, action.dest):
            default = action.default
            if isinstance(default, str) and action.type in (int, float):
                default = action.type(default)
            if default is None and action.required and action.choices:
                default = next(iter(action.choices))
            setattr(namespace, action.dest, default)
    vars(namespace).update({**parser._defaults, **vars(namespace)})
    return namespace, []


def from_config(
    original: Any, cls: Any, /, name: Any = None, *args: Any, config: Any = None, **kwargs: Any
) -> Any:
    """transformers' `from_pretrained`."""
    name = name or kwargs.pop("pretrained_model_name_or_path", None)
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None)
    attention = kwargs.pop("attn_implementation", None)
    if config is None or isinstance(config, (str, os.PathLike)):
        config = cls.config_class.from_pretrained(config or name, **{**kwargs, "return_unused_kwargs": True})[
            0
        ]
    if dtype is None and int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5:
        dtype = "auto"
    if dtype == "auto":
        dtype = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    if attention is not None:
        config._attn_implementation = attention
    if kwargs.keys() & {"quantization_config", "load_in_8bit", "load_in_4bit"} and current.simulation:
        current.simulation.assume(
            "Quantisation on loading is not applied: the weights count at their full size."
        )
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        return cls(config, *args).eval()
    finally:
        torch.set_default_dtype(before)


def flash_as_sdpa(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' check of the attention that a model asks for."""
    if "flash" in str(attn_implementation) and current.simulation is not None:
        current.simulation.assume(
            f"{attn_implementation} counts as torch's own fused attention, padding included."
        )
        attn_implementation = "sdpa"
    return original(model, attn_implementation, *args, **kwargs)


def cached_config(original: Any, cls: Any, name: Any, /, **kwargs: Any) -> Any:
    try:
        return original(cls, name, **{**kwargs, "local_files_only": True})
    except OSError:
        raise FileNotFoundError(
            f"the configuration of {name} is not in the Hugging Face cache, and nothing is fetched. "
            f"Run `hf download {name} config.json` once"
        ) from None
