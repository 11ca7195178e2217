"""Score a classifier on EuroSAT's test split, and time it against the default net of `train`."""

import json
from pathlib import Path

from benchmarks.common import argument_parser, data_folder
from rsnas import api
from rsnas.export.checks import measure_latency
from rsnas.export.onnx import to_onnx
from rsnas.inference.model import open_model, resolve_model
from rsnas.inference.session import Session
from rsnas.nets.registry import DEFAULT_CLASSIFIER, build_for, find_architecture
from rsnas.training.validation import Predictor

_ROUNDS = 200


def main() -> None:
    """Print the accuracy, and the best ms per image of both nets at the model's input size."""
    parser = argument_parser(__doc__)
    parser.add_argument("model", type=Path, nargs="?", default=Path("scenes"))
    model = resolve_model(parser.parse_args().model)
    _, card, session = open_model(model)
    default_net = Predictor(build_for(find_architecture(DEFAULT_CLASSIFIER), card), card)
    default = Session(to_onnx(default_net, len(card.mean), card.input_size).SerializeToString())
    rounds = [[measure_latency(each, card) for each in (session, default)] for _ in range(_ROUNDS)]
    latency, default_latency = map(min, zip(*rounds, strict=True))
    (scores,) = api.evaluate(model, truth=data_folder() / "scenes/eurosat")
    result = {
        "accuracy": scores["accuracy"],
        "parameters": card.parameters,
        "latency": latency,
        "default_latency": default_latency,
        "speed": default_latency / latency,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
