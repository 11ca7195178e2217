"""Each building's main direction, shared with its neighbours where they nearly agree."""

import numpy as np

from rsnas.polygonize.contours import Arcs
from rsnas.polygonize.instances import merge_neighbors
from rsnas.polygonize.ragged import Flags, Floats, Ints, Points, sums
from rsnas.polygonize.regularize.line_fit import SLANT_PRICE, Walls, misfit, scatter, unit

_SHARPNESS = (1.5, 3, 4)  # of the window that each round of the climb looks through
_OWN_DIRECTION_PRICE = 2.0  # times that of a wall
_NEARLY_SQUARE = np.radians(10)


def main_directions(
    arcs: Arcs, pieces: Walls, count: int, wall_price: float
) -> tuple[Ints, Points]:
    """The frame that each arc is squared to, and the direction of each of `count` frames.

    A frame is the pair of directions of one building, or of several that touch and agree.
    Angles are multiplied by four here, which makes walls at right angles agree.
    """
    is_shared = arcs.other[pieces.arc] > 0
    is_wall = arcs.other[pieces.arc] >= 0
    piece = np.concatenate([np.flatnonzero(is_wall), np.flatnonzero(is_shared)])
    building = np.concatenate([arcs.label[pieces.arc[is_wall]], arcs.other[pieces.arc[is_shared]]])
    heading = unit(scatter(pieces.moments)[1])[piece] ** 2
    length = np.abs(pieces.end - pieces.start)[piece]

    # Climb from the mean to the mode, so that a diagonal wall does not drag the others round.
    votes = heading * length**2
    direction = unit(sums(building, votes, count))
    for sharpness in _SHARPNESS:
        agreement = np.exp(sharpness * ((heading * direction[building].conj()).real - 1))
        direction = unit(sums(building, votes * agreement, count))

    # Turning four walls of length L by a small angle a adds 4 L³ a² / 12 to their misfit.
    stiffness = sums(building, length * agreement, count) ** 3 / 192 + 1e-6
    pull = direction * stiffness

    def cost(one: Ints, two: Ints) -> Floats:
        first, second = np.abs(pull[one]), np.abs(pull[two])
        angle = np.angle(pull[one] * pull[two].conj()) / 4
        return first * second / (first + second) * angle**2 - _OWN_DIRECTION_PRICE * wall_price

    def absorb(kept: Ints, gone: Ints) -> None:
        pull[kept] += pull[gone]

    shared = arcs.other > 0
    frame = merge_neighbors(count, arcs.label[shared], arcs.other[shared], cost, absorb)
    right, left = frame[arcs.label], frame[arcs.neighbor]
    stiffer = np.where(np.abs(pull[left]) > np.abs(pull[right]), left, right)
    return stiffer, np.exp(0.25j * np.angle(pull))


def settle_directions(
    walls: Walls, main: Points, frame: Ints, price: Floats, count: int
) -> tuple[Points, Points]:
    """Turn each frame to fit its walls. Gives the walls' directions, and each frame's turn.

    Whole walls show the direction better than the pieces did, so some that seemed to slant turn
    out to be square.
    """
    stretch = scatter(walls.moments)[1]
    is_across = (stretch * main.conj() ** 2).real < 0
    nearest = np.where(walls.direction == 0, main * np.where(is_across, 1j, 1), walls.direction)
    error = stretch * nearest.conj() ** 2

    def fitted_to(chosen: Flags) -> Points:
        return np.sqrt(unit(sums(frame, error * chosen, count)))

    is_square = walls.direction != 0
    is_close = error.real > np.abs(error) * np.cos(2 * _NEARLY_SQUARE)
    loss = misfit(walls.moments, nearest * fitted_to(is_square | is_close)[frame]) - misfit(
        walls.moments, walls.direction
    )
    is_square |= loss < (SLANT_PRICE - 1) * price
    turns = fitted_to(is_square)
    return nearest * turns[frame] * is_square, turns
