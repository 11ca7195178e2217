"""The record of `rsnas finetune`."""

from dataclasses import dataclass
from typing import Literal

from rsnas.card import Precision
from rsnas.records import Record

Outcome = Literal["improved", "no_gain", "too_few_labels"]


@dataclass(frozen=True, kw_only=True)
class FinetuneResult(Record):
    """The model that `rsnas finetune` wrote.

    Attributes:
        output: The model's file.
        outcome: `improved` if it is the tuned model. After `no_gain` or `too_few_labels` it is the
            starting model, unchanged.
        before: The starting model's metrics on the labelled ground that was held out of training.
        after: Those of the model that was written.
        rejected: After `no_gain`, those of the tuned model.
        labelled: The number of polygons of `--labels` on the scenes.
        added: The number of buildings that corrections added or reshaped.
        removed: The number of places from which corrections removed a building, or part of one.
        held_out: The number of buildings and corrections behind the metrics or, for land cover,
            of squares of 128 pixels.
        scenes: The number of scenes.
        labelled_scenes: The number of them that have labels or corrections.
        teacher: The model whose predictions were learned on the other ground.
        precision: The number type that the model computes in.
        steps: The number of optimizer steps.
        seconds: The wall-clock time.
    """

    output: str
    outcome: Outcome
    before: dict[str, float] | None = None
    after: dict[str, float] | None = None
    rejected: dict[str, float] | None = None
    labelled: int | None = None
    added: int | None = None
    removed: int | None = None
    held_out: int | None = None
    scenes: int
    labelled_scenes: int
    teacher: str | None = None
    precision: Precision
    steps: int | None = None
    seconds: float
