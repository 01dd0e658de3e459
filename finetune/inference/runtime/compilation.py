"""Ahead-of-time compilation of layer stages, once for each layer config and processor, cached on disk.

Weights are arguments, so one compiled stage serves every layer and every checkpoint with the same config. Compilation
needs a C++ compiler, and runs in a child process whose main module is `compile_process`.
"""

import inspect
import json
import logging
import os
import subprocess
import weakref
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import partial
from hashlib import sha256
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor

from finetune.inference.runtime.layers import STAGES, LayerConfig, LayerStage, PackedLayers, StageWeights
from finetune.inference.runtime.linear import LinearKernel, create_kernel
from finetune.model import torch_internals
from finetune.model.device import MIN_HIDDEN_SIZE_FOR_LOW_PRECISION
from finetune.utils.processes import kill_child, start_module

logger = logging.getLogger(__name__)

RUNTIME_SECONDS_BEFORE_COMPILING = 2.0
_EXAMPLE_TOKEN_COUNT = 256


class CompileMode(Enum):
    """The values are those of the `compile` option."""

    BLOCKING = True
    DISABLED = False
    BACKGROUND = None
    """Load cached packages, and compile missing ones in the background once the model has run for long enough."""


class Compiler:
    """Replaces the stages of `PackedLayers` with compiled ones. `compile` is the value of a `CompileMode`."""

    def __init__(self, config: LayerConfig, compile: bool | None) -> None:
        self.mode = CompileMode(compile)
        if self.mode is CompileMode.BACKGROUND and config.hidden_size < MIN_HIDDEN_SIZE_FOR_LOW_PRECISION:
            self.mode = CompileMode.DISABLED
        self._config = config
        self._runtime_seconds = 0.0
        self._attempted_precisions: set[str] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def attach_stages(self, layers: PackedLayers) -> None:
        """Load the compiled stages of `layers` from the cache. In blocking mode, compile them if they are missing."""
        if self.mode is CompileMode.DISABLED or not layers.kernel.is_compilable:
            return
        if self._load_stages(layers) or self.mode is not CompileMode.BLOCKING:
            return
        logger.info("Compiling the %s layer for this processor. This happens once.", layers.kernel.precision)
        process = self._start_process([layers.kernel])
        try:
            if process.wait():
                log_path = _get_cache_directory() / "compile.log"
                logger.warning("Compiling failed, so layers run uncompiled. See %s.", log_path)
        finally:
            kill_child(process)  # It is still running after a KeyboardInterrupt.
        self._load_stages(layers)

    def record_runtime(self, seconds: float, all_layers: Iterable[PackedLayers]) -> None:
        """Add `seconds` to the model's runtime, and start or collect background compilation for `all_layers`."""
        self._runtime_seconds += seconds
        if self.mode is not CompileMode.BACKGROUND or self._runtime_seconds < RUNTIME_SECONDS_BEFORE_COMPILING:
            return
        if self._process and self._process.poll() is None:
            return
        pending = [layers for layers in all_layers if layers.kernel.is_compilable and not layers.is_compiled]
        if self._process:
            self._process = None
            pending = [layers for layers in pending if not self._load_stages(layers)]
        if kernels := [
            layers.kernel for layers in pending if layers.kernel.precision not in self._attempted_precisions
        ]:
            self._attempted_precisions.update(kernel.precision for kernel in kernels)
            try:
                self._process = self._start_process(kernels)
            except OSError as error:  # A read-only cache directory must not fail a request.
                logger.warning("Layers run uncompiled: %s. Set DECISION_TOKENS_CACHE to a writable directory.", error)

    def _start_process(self, kernels: list[LinearKernel]) -> subprocess.Popen[bytes]:
        cache_directory = _get_cache_directory()
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        request = {
            "config_class": f"{type(self._config).__module__}:{type(self._config).__name__}",
            "config_fields": vars(self._config),
            "kernels": [(kernel.precision, str(kernel.dtype).removeprefix("torch.")) for kernel in kernels],
        }
        niceness = "0" if self.mode is CompileMode.BLOCKING else "19"
        arguments = [str(cache_directory.absolute()), niceness, json.dumps(request)]
        with (cache_directory / "compile.log").open("wb") as log_file:
            process = start_module(f"{__package__}.compile_process", arguments, log_file)
        weakref.finalize(self, kill_child, process)  # Also runs at exit. In a forked child, `poll` reports it as ended.
        return process

    def _load_stages(self, layers: PackedLayers) -> bool:
        """Load cached packages into `layers`, and return whether it is compiled."""
        paths = [_get_package_path(self._config, layers.kernel, stage) for stage in STAGES]
        if not layers.is_compiled and all(path.is_file() for path in paths):
            try:
                stages = [partial(_call_compiled_stage, torch_internals.load_compiled_package(path)) for path in paths]
            except torch_internals.API_ERRORS as error:
                logger.warning("Layers run uncompiled: cannot load %s (%s). Delete its directory.", paths[0], error)
                return False
            layers.project_qkv, layers.apply_output_and_mlp = stages
            layers.is_compiled = True
        return layers.is_compiled


def _call_compiled_stage(
    function: Callable[[list[Tensor]], Sequence[Tensor]], weights: StageWeights, *inputs: Tensor
) -> Sequence[Tensor]:
    return function([*weights.tensors, *inputs])


def _get_cache_directory() -> Path:
    return Path(os.environ.get("DECISION_TOKENS_CACHE") or user_cache_path("decision-tokens"))


def _get_package_path(config: LayerConfig, kernel: LinearKernel, stage: str) -> Path:
    """Return a path whose name hashes everything that the compiled code depends on."""
    definitions: list[Any] = [Compiler, type(config), StageWeights, LinearKernel, torch_internals]
    sources = [Path(inspect.getfile(definition)).read_text(encoding="utf-8") for definition in definitions]
    capabilities = sorted(torch.cpu.get_capabilities().items())
    identity = (sources, torch.__version__, capabilities, config, type(kernel), kernel.dtype)
    digest = sha256(repr(identity).encode()).hexdigest()[:20]
    return _get_cache_directory() / f"{kernel.precision}-{stage}-{digest}.pt2"


class _StageModule(torch.nn.Module):
    """A stage with the flat argument list of `_call_compiled_stage`."""

    def __init__(self, stage: LayerStage, weights: StageWeights) -> None:
        super().__init__()
        self._apply_stage = lambda tensors: stage(weights.replace_tensors(tensors), *tensors)

    def forward(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._apply_stage(iter(tensors))


def _create_example_weights(config: LayerConfig, kernel: LinearKernel, stage: str) -> StageWeights:
    weights = StageWeights(kernel, {}, {})
    for name, spec in config.get_weight_specs(stage).items():
        tensor = torch.randn(spec.shape)
        if tensor.ndim == 1:
            weights.vectors[name] = tensor
        else:
            weights.matrices[name] = kernel.create_traceable_weight(tensor)
    return weights


def _compile_stage(config: LayerConfig, kernel: LinearKernel, stage: str) -> None:
    weights = _create_example_weights(config, kernel, stage)
    inputs = config.create_example_inputs(stage, _EXAMPLE_TOKEN_COUNT, kernel.dtype)
    token_axis = torch.export.Dim("tokens", min=1)
    dynamic_shapes: list[Any] = [*(None for _ in weights.tensors), *({0: token_axis} for _ in inputs)]
    module = _StageModule(getattr(config, stage), weights)
    program = torch.export.export(module, ([*weights.tensors, *inputs],), dynamic_shapes=(dynamic_shapes,))
    path = _get_package_path(config, kernel, stage)
    temporary_path = path.with_suffix(".part.pt2")
    torch_internals.compile_package(program, temporary_path)
    temporary_path.replace(path)


@torch.no_grad()
def compile_packages(request_json: str) -> None:
    """Compile the missing packages among those in `request_json`, which `Compiler` passes to the child process."""
    request = json.loads(request_json)
    config = resolve_name(request["config_class"])(**request["config_fields"])
    for precision, dtype_name in request["kernels"]:
        kernel = create_kernel(precision, getattr(torch, dtype_name), torch.device("cpu"))
        for stage in STAGES:
            if not _get_package_path(config, kernel, stage).is_file():
                _compile_stage(config, kernel, stage)
