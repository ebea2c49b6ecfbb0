"""The share of targets reached against epochs spent, as SVG, with no plotting library."""

from html import escape
from typing import Any

import numpy as np

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#666666")
LEFT, RIGHT, TOP, BOTTOM = 64, 700, 20, 350
WORK = 50


def draw(results: dict[str, list[dict[str, Any]]]) -> str:
    def x(spent: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * spent / WORK, 1)

    def y(share: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    def text(at_x: float, at_y: float, words: str, more: str = 'text-anchor="middle"') -> str:
        return f'<text x="{at_x}" y="{at_y}" {more}>{escape(words)}</text>'

    parts = ['<rect width="720" height="400" fill="white"/>']
    for level in np.arange(0, 1.01, 0.2):
        parts.append(f'<path d="M{LEFT} {y(level)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 8, y(level) + 4, f"{level:.0%}", 'text-anchor="end"'))
    parts += [text(x(spent), BOTTOM + 18, str(spent)) for spent in range(0, WORK + 1, 10)]
    parts.append(text(x(WORK / 2), BOTTOM + 40, "Epochs spent, in full trials"))
    turned = 'text-anchor="middle" transform="rotate(-90)"'
    parts.append(text(-y(0.5), 16, "Targets reached by a completed trial", turned))

    for index, (label, runs) in enumerate(results.items()):
        costs = np.array([run["costs"] for run in runs])
        grid = np.linspace(0, WORK, 101)
        points = " ".join(f"{x(spent)},{y((costs <= spent).mean())}" for spent in grid)
        stroke = f'fill="none" stroke="{COLOURS[index]}" stroke-width="{2 if index else 3}"'
        parts.append(f'<polyline points="{points}" {stroke}/>')
        parts.append(f'<path d="M440 {258 + 18 * index}h24" {stroke}/>')
        parts.append(text(472, 262 + 18 * index, label, ""))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" font-size="13"'
    return "\n".join([f'{opening} font-family="sans-serif">', *parts, "</svg>\n"])
