"""The record of `rsnas train`."""

from dataclasses import dataclass

from rsnas.card import Kind
from rsnas.records import Record


@dataclass(frozen=True, kw_only=True)
class TrainResult(Record):
    """The run that `rsnas train` finished.

    A skipped run of release 0.1.0 has null for what it did not record.

    Attributes:
        output: The run folder.
        task: `segmentation` or `classification`.
        kind: `buildings` or `cover`.
        architecture: The name or origin of the architecture.
        parameters: The number of parameters, after any pruning.
        device: Where the net trained: `cpu` or `cuda`.
        processes: The number of training processes.
        steps: The number of optimizer steps.
        best_step: The step of the checkpoint that was kept.
        validation: That checkpoint's validation metrics. It was chosen by `score`, their mean.
        validation_before: The same metrics of the model that training started from, if it has the
            dataset's classes. It is a candidate too, and `best_step` is 0 if it was kept.
        seconds: The wall-clock time of the run.
        resumed_at_step: The step from which a stopped run was continued.
    """

    output: str
    task: str
    kind: Kind
    architecture: str
    parameters: int
    device: str | None
    processes: int | None
    steps: int | None
    best_step: int
    validation: dict[str, float]
    validation_before: dict[str, float] | None = None
    seconds: float | None
    resumed_at_step: int | None = None
