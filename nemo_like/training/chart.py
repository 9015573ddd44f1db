"""Draws curves over a run's steps as inline SVG.

Places are percentages of the plot, so that it fits any width while its labels keep their size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from nemo_like.markup import note, tag

_MAX_POINTS, _MAX_DOTS = 200, 40
_NUM_TICKS = 4

# A step, and a figure at that step.
Point = tuple[float, float]


@dataclass(frozen=True)
class Curve:
    """`kind` is its class in the style sheet. With `is_dotted`, its points are marked if they are few."""

    name: str
    kind: str
    points: Sequence[tuple[float, float | None]]
    is_dotted: bool = True


def chart(title: str, curves: Sequence[Curve], *, unit: str = "", ceiling: float = math.inf) -> Markup:
    """The axis goes from 0 to `ceiling` at most, unless that would leave nothing under it."""
    drawn = [(curve, points) for curve in curves if (points := _thinned(curve))]
    if not drawn:
        return tag("figure", tag("h3", title), note("Nothing was measured."))
    steps, values = zip(*(point for _, points in drawn for point in points), strict=True)
    highest = min(max(values), ceiling) if min(values) < ceiling else max(values)
    levels, last = ticks(highest), max(*steps, 1)

    def place(point: Point) -> Point:
        return round(100 * point[0] / last, 2), round(100 - 100 * min(max(point[1] / levels[-1], 0), 1), 2)

    marks = []
    for level in levels:
        top = f"{place((0, level))[1]}%"
        marks.append(tag("line", x1=0, x2="100%", y1=top, y2=top))
        marks.append(tag("text.level", f"{level:g}{unit}", x=-8, y=top))
    for step in (step for step in ticks(last) if step <= last and step.is_integer()):
        marks.append(tag("text.step", f"{step:,.0f}", x=f"{place((step, 0))[0]}%", y="100%", dy=20))
    for curve, points in drawn:
        line = tag(f"polyline.{curve.kind}", points=" ".join("{},{}".format(*place(p)) for p in points))
        marks.append(tag("svg", line, viewBox="0 0 100 100", preserveAspectRatio="none"))
        for point in points if len(points) <= (_MAX_DOTS if curve.is_dotted else 1) else ():
            label, (x, y) = f"{curve.name} at step {point[0]:,.0f}: {point[1]:.4g}{unit}", place(point)
            marks.append(tag(f"circle.{curve.kind}", tag("title", label), cx=f"{x}%", cy=f"{y}%", r=4))
    above = (
        f"Figures over {levels[-1]:g}{unit} are drawn at the top. The highest is {max(values):,.0f}{unit}."
    )
    return tag(
        "figure",
        tag("h3", title),
        tag("div.legend", (tag(f"span.{curve.kind}", curve.name) for curve, _ in drawn)),
        tag("div.plot", tag("svg", marks, role="img", aria_label=title)),
        note(above) if max(values) > levels[-1] else None,
    )


def ticks(highest: float) -> list[float]:
    """A few round numbers, from 0 to the first that is not under `highest`."""
    rough = (highest if highest > 0 else 1) / _NUM_TICKS
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough)
    return [float(f"{gap * count:.6g}") for count in range(math.ceil(_NUM_TICKS * rough / gap - 1e-9) + 1)]


def _thinned(curve: Curve) -> list[Point]:
    """Its finite points. Neighbours are averaged if they are many, so a long run's page stays small."""
    points = [(step, value) for step, value in curve.points if value is not None and math.isfinite(value)]
    if len(points) <= _MAX_POINTS:
        return points
    return [tuple(part.mean(axis=0).tolist()) for part in np.array_split(np.array(points), _MAX_POINTS)]
