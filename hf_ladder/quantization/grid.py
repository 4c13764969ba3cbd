"""The values that a matrix's survivors may take: row scale × column scale × one of a few levels."""

import math
from functools import cache
from typing import TypedDict

import torch
from torch import Tensor

from hf_ladder.family.quantized import SCALE_DTYPE

#: Of the survivors over their scales. The histogram has so many bins, up to so many times the root mean square.
_BINS, _REACH = 512, 8.0
_BALANCING_PASSES = 3
#: A weight counts towards its scales only up to this many times the typical size.
_CLIPPED_AT = 6.0
_LLOYD_ITERATIONS = 30
_HIGHEST_LEVEL = 127
#: For a row or a column with no survivors. The product of two such variances must not underflow.
_LEAST_SCALE = 1e-8
#: A weight stays exact if rounding it would do this many times the mean damage. It then takes about 48 bits, and those
#: would save about as much if they were spread over the others.
EXACT_FROM = 60.0
_MOST_EXACT_SHARE = 0.01


class Profile(TypedDict):
    """How a stack of matrices' survivors are distributed. It serves for any width."""

    #: Their root mean squares, by (expert, row) and by (expert, column).
    row_scales: Tensor
    column_scales: Tensor
    #: Flat positions of the weights that should stay exact, the worst first.
    outliers: Tensor
    #: Of the other survivors' magnitudes over their scales, each weighted by what an error in it costs.
    histogram: Tensor


def profile(weight: Tensor, mask: Tensor, importance: Tensor, width: int, keeps_outliers: bool = True) -> Profile:
    """All three are (experts, rows, columns). An error e in a weight costs its `importance` × e²."""
    kept = mask.float()
    sizes = weight.abs().mul_(kept)
    # One huge weight would decide a root mean square, but hardly moves the mean of the roots.
    typical = outer(*_balanced_means(sizes.sqrt(), kept)).square_()
    clipped = torch.minimum(sizes, typical.mul_(_CLIPPED_AT), out=typical)
    rows, columns = (means.sqrt() for means in _balanced_means(clipped.square(), kept))
    scales = outer(rows, columns)
    costs = scales.square().mul_(importance).mul_(kept)
    sizes.div_(scales)
    outliers = torch.empty(0, dtype=torch.long, device=weight.device)
    if keeps_outliers:
        outliers = _outliers(sizes, _histogram(clipped.div_(scales), costs), costs, int(kept.sum()), width)
        costs.view(-1)[outliers] = 0
    return Profile(row_scales=rows, column_scales=columns, outliers=outliers, histogram=_histogram(sizes, costs))


def _balanced_means(values: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Factors for the rows and the columns, over which the kept `values` have a mean of 1 in each."""
    in_rows, in_columns = kept.sum(2).clamp_(min=1), kept.sum(1).clamp_(min=1)
    columns = torch.ones_like(in_columns)
    for _ in range(_BALANCING_PASSES):
        rows = ((values @ (1 / columns)[:, :, None])[:, :, 0] / in_rows).clamp_(min=_LEAST_SCALE**2)
        columns = (((1 / rows)[:, None] @ values)[:, 0] / in_columns).clamp_(min=_LEAST_SCALE**2)
    return rows, columns


def _histogram(sizes: Tensor, costs: Tensor) -> Tensor:
    bins = sizes.mul(_BINS / _REACH).clamp_(max=_BINS - 1).flatten().long()
    return torch.zeros(_BINS, device=sizes.device).index_add_(0, bins, costs.flatten())


def _outliers(sizes: Tensor, histogram: Tensor, costs: Tensor, survivors: int, width: int) -> Tensor:
    levels, unit = fit_levels(histogram, 2**width)
    rounded = Rounder(levels.to(sizes.device)).nearest(sizes / unit).mul_(unit)
    damage = rounded.sub_(sizes).square_().mul_(costs).flatten()
    mean_damage = rounding_error(histogram, 2**width) / max(1, survivors)
    candidates = (damage > EXACT_FROM * mean_damage).nonzero()[:, 0]
    order = damage[candidates].argsort(descending=True, stable=True)
    return candidates[order[: math.floor(_MOST_EXACT_SHARE * survivors)]]


def outer(rows: Tensor, columns: Tensor) -> Tensor:
    """For each expert, in float32."""
    return rows.float()[..., :, None] * columns.float()[..., None, :]


def as_scales(values: Tensor) -> Tensor:
    return values.clamp(min=_LEAST_SCALE).to(SCALE_DTYPE)


def fit_levels(histogram: Tensor, count: int) -> tuple[Tensor, float]:
    """`count` rising int8 levels, none of them 0, and the root mean squares that a level of 1 stands for.

    They are symmetric, by Lloyd's algorithm. With an odd count, the negative side has one fewer.
    """
    masses = histogram.double().cpu() + 1e-30
    sides = [_lloyd(masses, half) for half in (count // 2, count - count // 2)]
    unit = float(max(side[-1] for side in sides)) / _HIGHEST_LEVEL
    negative, positive = (_distinct_integers(side / unit) for side in sides)
    return torch.cat([-negative.flip(0), positive]).to(torch.int8), unit


def _lloyd(masses: Tensor, count: int) -> Tensor:
    # With many levels, the best have a density that goes with the cube root of the data's. That is the start.
    reached = masses.pow(1 / 3).cumsum(0)
    levels = _centres()[torch.searchsorted(reached, (torch.arange(count) + 0.5) / count * reached[-1])]
    totals, moments = (torch.nn.functional.pad(each.cumsum(0), (1, 0)) for each in (masses, masses * _centres()))
    for _ in range(_LLOYD_ITERATIONS):
        edges = torch.searchsorted(_centres(), (levels[1:] + levels[:-1]) / 2)
        edges = torch.cat([edges.new_zeros(1), edges, edges.new_full((1,), _BINS)])
        mass = totals[edges].diff()
        levels = torch.where(mass > 1e-9 * totals[-1], moments[edges].diff() / mass, levels).sort().values
    return levels


def _distinct_integers(levels: Tensor) -> Tensor:
    """As near to the rising `levels` as whole numbers from 1 to 127 can be, with no two alike if there is room."""
    ranks = torch.arange(len(levels))
    gaps = (levels.round() - ranks).clamp(min=1).cummax(0).values
    return (gaps.clamp(max=_HIGHEST_LEVEL + 1 - len(levels)) + ranks).clamp(min=1)


def rounding_error(histogram: Tensor, count: int) -> float:
    """The damage of rounding each survivor to the nearest of `count` levels."""
    levels, unit = fit_levels(histogram, count)
    # Several points in each bin, since the finest levels are hardly further apart than the bins.
    points = (_centres()[:, None] + torch.linspace(-0.4, 0.4, 5) * _REACH / _BINS).float() / unit
    points = torch.stack([points, -points])
    errors = (Rounder(levels).nearest(points.clone()) - points).square().mean((0, 2))
    return float(errors.double() @ histogram.double().cpu()) * unit**2


@cache
def _centres() -> Tensor:
    return (torch.arange(_BINS, dtype=torch.float64) + 0.5) * _REACH / _BINS


class Rounder:
    """Finds the nearest of some int8 levels. Halfway points are multiples of ½, so a table of those cells is exact."""

    def __init__(self, levels: Tensor) -> None:
        cells = (torch.arange(512, device=levels.device) - 255.5) / 2
        self._indices = (cells[:, None] - levels).abs().argmin(1)
        self._levels = levels[self._indices].float()

    def nearest(self, values: Tensor) -> Tensor:
        """`values` is used up."""
        return self._levels.index_select(0, _cells(values)).view(values.shape)

    def indices(self, values: Tensor) -> Tensor:
        return self._indices.to(torch.uint8).index_select(0, _cells(values)).view(values.shape)


def _cells(values: Tensor) -> Tensor:
    return values.mul_(2).add_(256).clamp_(0, 511).flatten().int()
