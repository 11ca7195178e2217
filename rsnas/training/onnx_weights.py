"""Rebuild a torch net from its ONNX export, so that a model file alone can be fine-tuned.

The exporter keeps the names of only some weights. The others are matched with their layers by the
order in which they run, and the result is checked against the graph's own predictions.
"""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from rsnas.card import MAX_ONNX_DIFFERENCE, ONNX_KEY_PREFIX
from rsnas.errors import RsnasError
from rsnas.inference.model import open_model
from rsnas.inference.precision import to_fp32
from rsnas.inference.session import INPUT_NAME, Session
from rsnas.nets.base import count_parameters
from rsnas.nets.registry import build_for
from rsnas.training.checkpoint import Checkpoint, read_architecture
from rsnas.training.validation import Predictor

# The side of the random image on which a rebuilt segmenter is checked.
_PROBE_SIZE = 64
# An export leaves out the weights of cells that nothing reads, but not more than this allows.
_MAX_PARAMETERS_PER_BYTE = 4
# The exporter numbers the kernels that it folds a BatchNorm into, in running order.
_FOLDED_PREFIX = "onnx::Conv_"
_DEQUANTIZED_SUFFIX = "_DequantizeLinear_Output"

Weights = Mapping[str, Tensor]


def load_onnx(path: Path) -> Checkpoint:
    """Rebuild the net of an fp32, compact or int8 model, and check that it predicts the same."""
    graph, card, session = open_model(path)
    refusal = RsnasError(
        f"{path}: the net cannot be rebuilt from this export; give --init its run folder"
    )
    try:
        architecture = read_architecture(session.metadata, path, ONNX_KEY_PREFIX)
    except KeyError as error:
        raise RsnasError(
            f"{path}: does not record its architecture, as older exports do not; give --init its "
            "run folder, or export that again"
        ) from error
    if card.precision == "fp16":
        raise RsnasError(f"{path}: is in fp16; give --init its run folder, or another export")
    with torch.device("meta"):  # so that a small file cannot ask for a huge net
        if count_parameters(build_for(architecture, card)) > _MAX_PARAMETERS_PER_BYTE * len(graph):
            raise refusal

    net = build_for(architecture, card)
    predictor = Predictor(net, card)
    size = card.input_size or _PROBE_SIZE
    noise = torch.randn(1, len(card.mean), size, size, generator=torch.Generator().manual_seed(0))
    # An int8 graph of 8-bit imagery takes no negative values.
    probe = (noise * predictor.std + predictor.mean).clamp(min=0)
    try:
        model = to_fp32(onnx.load_from_string(graph))
        _copy_weights(model.graph, predictor, probe)
    except (LookupError, ValueError, RuntimeError) as error:
        raise refusal from error
    expected = Session(model.SerializeToString()).run(probe.numpy())
    difference = np.abs(predictor.run(probe.numpy()) - expected).max()
    if not difference <= MAX_ONNX_DIFFERENCE:  # which also refuses NaN
        raise refusal
    return Checkpoint(net, architecture, card)


@torch.no_grad()
def _copy_weights(graph: onnx.GraphProto, predictor: Predictor, probe: Tensor) -> None:
    weights = {t.name: torch.tensor(numpy_helper.to_array(t)) for t in graph.initializer}
    layers = _layers_in_running_order(predictor, probe)
    _copy_convolutions(graph, weights, predictor, layers=layers)

    # A linear layer over a feature map becomes a MatMul with its weight transposed.
    linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
    matrices = _constant_operands(graph, "MatMul", weights)
    for layer, matrix in zip(linear, matrices, strict=False):
        layer.weight.copy_(matrix.T)

    # What is left has kept its name, except for ConvNeXt's layer scales, which were reshaped.
    scales = iter([scale for scale in _constant_operands(graph, "Mul", weights) if scale.ndim > 1])
    matched = {id(parameter) for layer in layers for parameter in layer.parameters()}
    for name, parameter in predictor.named_parameters():
        if name in weights:
            parameter.copy_(weights[name])
        elif id(parameter) not in matched and parameter.ndim == 1:
            parameter.copy_(next(scales, parameter).flatten())
    if not any(node.op_type == "Sub" and INPUT_NAME in node.input for node in graph.node):
        _unfold_normalization(predictor, layers)


def _copy_convolutions(
    graph: onnx.GraphProto, weights: Weights, predictor: Predictor, *, layers: list[nn.Module]
) -> None:
    """The export folded each BatchNorm into its convolution, so it comes back as only a bias."""
    # The quantizer reorders the nodes, and adds a suffix to the name of each kernel.
    nodes = {
        node.input[1].removesuffix(_DEQUANTIZED_SUFFIX): node
        for node in graph.node
        if node.op_type == "Conv"
    }
    numbered = (name for name in nodes if name.startswith(_FOLDED_PREFIX))
    folded = sorted(numbered, key=lambda name: int(name.removeprefix(_FOLDED_PREFIX)))
    names = {layer: f"{name}.weight" for name, layer in predictor.named_modules()}
    for convolution, following in pairwise([*layers, None]):
        if not isinstance(convolution, nn.Conv2d):
            continue
        node = nodes.get(names[convolution]) or nodes[folded.pop(0)]
        kernel, *biases = (weights[name] for name in node.input[1:])
        convolution.weight.copy_(kernel)
        if isinstance(following, nn.BatchNorm2d):
            # This cancels the division by the root of its initial variance, which is 1.
            following.weight.fill_((1 + following.eps) ** 0.5)
            following.bias.copy_(biases[0])
        elif convolution.bias is not None:
            convolution.bias.copy_(biases[0])


def _unfold_normalization(predictor: Predictor, layers: list[nn.Module]) -> None:
    """Make a first convolution that took raw values take normalised ones again."""
    convolution, following = layers[:2]
    assert isinstance(convolution, nn.Conv2d)
    bias = following.bias if isinstance(following, nn.BatchNorm2d) else convolution.bias
    assert bias is not None
    bias.add_((convolution.weight * predictor.mean).sum(dim=(1, 2, 3)))
    convolution.weight.mul_(predictor.std)


def _constant_operands(graph: onnx.GraphProto, operator: str, weights: Weights) -> list[Tensor]:
    nodes = (node for node in graph.node if node.op_type == operator)
    return [weights[name] for node in nodes for name in node.input if name in weights]


def _layers_in_running_order(predictor: Predictor, probe: Tensor) -> list[nn.Module]:
    """Return the convolutions, linear layers and BatchNorms as a forward pass calls them."""
    called: list[nn.Module] = []
    kinds = nn.Conv2d | nn.Linear | nn.BatchNorm2d
    layers = [layer for layer in predictor.modules() if isinstance(layer, kinds)]
    hooks = [layer.register_forward_hook(lambda own, *_: called.append(own)) for layer in layers]
    predictor(probe)
    for hook in hooks:
        hook.remove()
    return called
