"""The record of `rsnas search`."""

from dataclasses import dataclass

from rsnas.records import Record


@dataclass(frozen=True, kw_only=True)
class SearchResult(Record):
    """The architecture that `rsnas search` chose.

    Attributes:
        output: The file of its genotype.
        winner: Whether it came from the `supernet`, or is the `starter` net.
        space: The search space.
        method: The search method.
        origin: How it was derived, in words.
        parameters: Its number of parameters.
        macs_per_pixel: Its multiply-accumulate operations for each input pixel.
        latency_ms_per_mpx: Its measured latency, in milliseconds of one core per megapixel.
        scores: Its validation score after each rung of successive halving, or in the paper's
            space, that of the supernet.
        losses: Its validation loss after each rung.
        survived: In the paper's space, the rounds for which it survived pruning.
        stable: Whether that was three rounds or more.
        candidates: The number of architectures that were evaluated.
        pareto_set: How many of them lie on the Pareto front.
        supernet_steps: The number of steps that the supernet trained for.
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
    latency_ms_per_mpx: float
    scores: list[float]
    losses: list[float] | None = None
    survived: int | None = None
    stable: bool | None = None
    candidates: int
    pareto_set: int
    supernet_steps: int
    processes: int
    seconds: float
    resumed: bool | None = None
