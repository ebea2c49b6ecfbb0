"""Mean regret against epochs spent, as SVG, so that the benchmark needs no plotting library."""

from html import escape
from typing import Any

import numpy as np

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
LEFT, RIGHT, TOP, BOTTOM = 64, 700, 20, 350
CEILING = 0.6


def draw(results: dict[str, list[dict[str, Any]]], work: int) -> str:
    def x(spent: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * spent / work, 1)

    def y(regret: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * regret / CEILING, 1)

    def text(at_x: float, at_y: float, words: str, more: str = 'text-anchor="middle"') -> str:
        return f'<text x="{at_x}" y="{at_y}" {more}>{escape(words)}</text>'

    parts = ['<rect width="720" height="400" fill="white"/>']
    for level in np.arange(0, CEILING + 0.01, 0.1):
        parts.append(f'<path d="M{LEFT} {y(level)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 8, y(level) + 4, f"{level:.0%}", 'text-anchor="end"'))
    parts += [text(x(spent), BOTTOM + 18, str(spent)) for spent in range(0, work + 1, 5)]
    parts.append(text(x(work / 2), BOTTOM + 40, "Epochs spent, in full trials"))
    turned = 'text-anchor="middle" transform="rotate(-90)"'
    parts.append(text(-y(CEILING / 2), 16, "Regret of the best completed trial", turned))

    grid = np.linspace(0, work, 81)
    for index, (label, runs) in enumerate(results.items()):
        steps = [
            np.r_[1, run["regret"]][np.searchsorted(run["work"], grid, "right")] for run in runs
        ]
        line = zip(grid, np.mean(steps, axis=0), strict=True)
        points = " ".join(f"{x(spent)},{y(regret)}" for spent, regret in line if regret <= CEILING)
        stroke = f'fill="none" stroke="{COLOURS[index]}" stroke-width="{2 if index else 3}"'
        parts.append(f'<polyline points="{points}" {stroke}/>')
        parts.append(f'<path d="M440 {38 + 18 * index}h24" {stroke}/>')
        parts.append(text(472, 42 + 18 * index, label, ""))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" font-size="13"'
    return "\n".join([f'{opening} font-family="sans-serif">', *parts, "</svg>\n"])
