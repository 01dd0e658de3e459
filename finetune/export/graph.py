"""A torch module as an ONNX file."""

import logging
from pathlib import Path
from typing import Any

import torch

from finetune.checkpoint.format import ONNX_MODEL
from finetune.errors import require_extra

with require_extra("onnx"):
    import onnx
    import onnxscript  # noqa: F401  # torch exports with it
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


def save_graph(
    module: torch.nn.Module,
    example: dict[str, torch.Tensor],
    axes: Any,
    outputs: str | list[str],
    folder: Path,
    int8: bool,
    exact_last: bool = False,
) -> None:
    """Into an empty folder. `exact_last` leaves the last product, a head, unquantized."""
    names: dict[str, Any] = {
        "input_names": list(example),
        "output_names": [outputs] if isinstance(outputs, str) else outputs,
    }
    program = torch.onnx.export(module.eval(), tuple(example.values()), dynamic_shapes=axes, verbose=False, **names)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported it
    program.save(folder / ONNX_MODEL)
    if int8:
        _quantize(folder / ONNX_MODEL, exact_last)


def _quantize(path: Path, exact_last: bool) -> None:
    """In blocks within each token. `quantize_dynamic` scales whole batches, so a row would depend on the others."""
    logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)
    graph, large = onnx.load(path), len(list(path.parent.iterdir())) > 1
    exact = [node.name for node in graph.graph.node if exact_last and node.op_type == "MatMul"][-1:]
    quantizer = MatMulNBitsQuantizer(
        graph, 8, block_size=32, is_symmetric=True, accuracy_level=4, nodes_to_exclude=exact
    )
    quantizer.process()
    for file in path.parent.iterdir():
        file.unlink()
    onnx.save(quantizer.model.model, path, save_as_external_data=large, location=f"{ONNX_MODEL}.data")
