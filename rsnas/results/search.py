"""The record of `rsnas search`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rsnas.records import Record


@dataclass(frozen=True, kw_only=True)
class SearchResult(Record):
    """The net that `rsnas search` chose.

    Attributes:
        output: The file of its architecture.
        winner: Whether it is the `parent`, was `pruned` from it, or came from the `supernet`.
        space: The search space.
        method: The search method.
        origin: How it was derived, in words.
        parameters: Its number of parameters.
        macs_per_pixel: Its multiply-accumulate operations for each input pixel.
        precision: The number type in which it was timed.
        latency_ms_per_mpx: A segmenter's measured latency, in milliseconds of one core per
            megapixel.
        latency_ms_per_image: A classifier's, per image.
        scores: A list of its one validation score. In the paper's space, that is the supernet's.
        validation: Its validation metrics.
        parent_parameters: The parent's number of parameters.
        parent_validation: The parent's validation metrics, after fine-tuning if that helped.
        speed_against_parent: How many times as fast as the parent it is.
        survived: In the paper's space, the rounds for which it survived pruning.
        stable: Whether that was three rounds or more.
        candidates: The number of architectures that were evaluated.
        pareto_set: How many of them lie on the Pareto front.
        supernet_steps: The number of training steps of the whole search.
        processes: The number of training processes.
        seconds: The wall-clock time of the search.
        resumed: True if a stopped search was continued.
    """

    output: str
    winner: str
    space: str
    method: str
    origin: str
    parameters: int
    macs_per_pixel: int
    precision: str | None = None
    latency_ms_per_mpx: float | None = None
    latency_ms_per_image: float | None = None
    scores: list[float]
    validation: dict[str, float] | None = None
    parent_parameters: int | None = None
    parent_validation: dict[str, float] | None = None
    speed_against_parent: float | None = None
    survived: int | None = None
    stable: bool | None = None
    candidates: int
    pareto_set: int
    supernet_steps: int
    processes: int
    seconds: float
    resumed: bool | None = None

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild a stored record, without the `losses` that it had up to release 0.4.0."""
        return super().from_state({key: state[key] for key in state.keys() - {"losses"}})
