"""The search spaces. Each has its layout, constraints, pruning strategy and final selection."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Protocol

import torch

from rsnas.card import ModelCard
from rsnas.config.commands.search import SearchConfig
from rsnas.nets.genotype import Genotype, Space, Stage
from rsnas.nets.registry import NAS_HRIS, STARTER
from rsnas.nets.spec import BuildOptions
from rsnas.search.candidates import Candidate, Constraints, measure
from rsnas.search.halving import SUPERNET_FRACTION, SuccessiveHalving
from rsnas.search.one_shot import AdaptivePruning, OneShotSearch, ScheduledPruning
from rsnas.search.population import feasible_candidates
from rsnas.search.supernet import METHODS, Method, Supernet, SupernetTrainer
from rsnas.search.survivors import LongestSurvivor, can_be_forced
from rsnas.training.budget import Budget
from rsnas.training.tasks import Segmentation
from rsnas.training.trainer import State

# Without --max-latency, a net of the fast space may take this many times as long as the starter.
_DEFAULT_SLOWDOWN = 1.5
_DEFAULT_GAMMA = 0.5
# The paper space keeps this much of the budget back, to time the survivors.
_TIMING_SECONDS = 20


class Selection(Protocol):
    """The last stage of a search, which ranks candidates once the supernet has made proposals."""

    @property
    def activity(self) -> str:
        """The text for the progress bar."""

    def run(self, budget: Budget) -> Iterator[float]:
        """Do any training, and yield after each step the fraction that is done."""

    def ranked(self) -> list[Candidate]:
        """Return the candidates, best first. The first meets the constraints."""

    def state(self) -> State:
        """Return the plain data from which `restore` continues."""

    def restore(self, state: State) -> None:
        """Continue from a stored state."""


class SearchSpace(ABC):
    """A search space, with the user's options for searching it.

    Attributes:
        LAYOUT: The genotype whose stem and stages the supernet has.
        DEFAULT_MAX_PARAMETERS: The constraint on size without --max-params.
        SCORE_LABEL: What a candidate's first score is, for the plot of the Pareto front.
    """

    LAYOUT: ClassVar[Genotype]
    DEFAULT_MAX_PARAMETERS: ClassVar[int]
    SCORE_LABEL: ClassVar[str]

    def __init__(self, config: SearchConfig) -> None:
        self.config = config
        self.max_parameters = config.max_params or self.DEFAULT_MAX_PARAMETERS

    @property
    def method(self) -> Method:
        """How the supernet mixes its operations."""
        return METHODS[self.config.method]

    def one_shot_search(self, task: Segmentation, device: torch.device) -> OneShotSearch:
        """Build the supernet, and the search that trains it."""
        options = BuildOptions(bands=len(task.card.mean), outputs=len(task.card.outputs))
        net = Supernet(self.LAYOUT, self.method, options)
        trainer = SupernetTrainer(net, task, device, seed=self.config.seed)
        return self.pruning_search(trainer) if self.method.is_gated else OneShotSearch(trainer)

    @abstractmethod
    def constraints(self, card: ModelCard) -> Constraints:
        """Return the constraints, with defaults filled in.

        Raises:
            UsageError: No net of this space can meet them.
        """

    @abstractmethod
    def supernet_budget(self, budget: Budget) -> Budget:
        """Return the part of the search's budget that the supernet trains for, starting now."""

    @abstractmethod
    def pruning_search(self, trainer: SupernetTrainer) -> OneShotSearch:
        """Return the search for a supernet with sigmoid gates."""

    @abstractmethod
    def selection(self, one_shot: OneShotSearch, constraints: Constraints) -> Selection:
        """Return the stage that turns the proposals of `one_shot` into ranked candidates."""


class FastSpace(SearchSpace):
    """Nets that are built for speed, and a search that takes minutes on a CPU.

    A short supernet training can propose cells, but cannot be trusted to choose among them. So it
    is pruned on a schedule, and successive halving selects the result.
    """

    LAYOUT = STARTER.model_copy(
        update={"stages": (Stage(width=32, cells=1), Stage(width=32, cells=2))}
    )
    DEFAULT_MAX_PARAMETERS = 250_000
    SCORE_LABEL = "validation score after the first rung"

    @property
    def method(self) -> Method:
        """The chosen method. With gates, k is 1: in such narrow cells, k = 4 saves no time."""
        method = super().method
        return method._replace(channel_divisor=1) if method.is_gated else method

    def constraints(self, card: ModelCard) -> Constraints:
        """Return the constraints. By default, latency is held to 1.5 times the starter net's."""
        latency = self.config.max_latency
        if latency is None:
            latency = _DEFAULT_SLOWDOWN * measure(STARTER, card).latency
        constraints = Constraints(self.max_parameters, latency)
        if not any(feasible_candidates([STARTER], card, constraints)):
            raise constraints.infeasible_error()
        return constraints

    def supernet_budget(self, budget: Budget) -> Budget:
        """Return a quarter of what is left."""
        return budget.fraction_of_remaining(SUPERNET_FRACTION)

    def pruning_search(self, trainer: SupernetTrainer) -> OneShotSearch:
        """Prune on a schedule."""
        return ScheduledPruning(trainer)

    def selection(self, one_shot: OneShotSearch, constraints: Constraints) -> Selection:
        """Select by successive halving."""
        return SuccessiveHalving(one_shot, constraints)


class PaperSpace(SearchSpace):
    """The space and the search of RBPC-NAS and NAS-HRIS, as published."""

    LAYOUT = NAS_HRIS
    DEFAULT_MAX_PARAMETERS = 210_000
    SCORE_LABEL = "validation score of the supernet"

    def constraints(self, card: ModelCard) -> Constraints:
        """Return the constraints. By default, any latency will do."""
        constraints = Constraints(self.max_parameters, self.config.max_latency or math.inf)
        if not can_be_forced(card, constraints):
            raise constraints.infeasible_error()
        return constraints

    def supernet_budget(self, budget: Budget) -> Budget:
        """Return all that is left, except the time to measure the survivors."""
        return budget.less(_TIMING_SECONDS).fraction_of_remaining(1)

    def pruning_search(self, trainer: SupernetTrainer) -> OneShotSearch:
        """Prune with the resource loss and the adaptive controller."""
        gamma = _DEFAULT_GAMMA if self.config.gamma is None else self.config.gamma
        return AdaptivePruning(trainer, self.max_parameters, gamma)

    def selection(self, one_shot: OneShotSearch, constraints: Constraints) -> Selection:
        """Select the longest survivor."""
        return LongestSurvivor(one_shot, constraints)


SPACES: dict[Space, type[SearchSpace]] = {"fast": FastSpace, "paper": PaperSpace}
