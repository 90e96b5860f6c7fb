"""Results as a chart: a panel for each engine, with a bar for each problem and peer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from gpudnn.tools.cli.bench import Result
from gpudnn.tools.cli.report import summaries

_COLOURS = {"torch": "#0072b2", "onnx": "#e69f00", "dpnp": "#009e73", "log": "#cc79a7", "copy": "#777777"}
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 9}  # a name with a $ in it is still text


def save(results: Sequence[Result], path: str) -> None:
    engines = list(dict.fromkeys(result.engine for result in results))
    bars = len(results) // len(engines) * max(len(summaries(results)) - 1, 1)
    with rc_context(_STYLE):
        figure = Figure((2.5 + 4.5 * len(engines), min(2 + 0.22 * bars, 100)), layout="constrained")
        for engine, panel in zip(engines, figure.subplots(1, len(engines), sharey=True, squeeze=False)[0], strict=True):
            _draw(panel, [result for result in results if result.engine is engine])
        figure.savefig(path, dpi=150)


def _draw(panel: Any, results: Sequence[Result]) -> None:
    found = summaries(results)
    names = [name for name in found if name != "copy"] or list(found)  # the copy stands in where there is no peer
    for position, name in enumerate(names):
        ratios = {row: result.ratios[name] for row, result in enumerate(results) if name in result.ratios}
        rows = [row + 0.8 * ((position + 0.5) / len(names) - 0.5) for row in ratios]
        label = f"{name}: geometric mean {found[name].geometric_mean:.2f}"
        bars = panel.barh(rows, list(ratios.values()), 0.8 / len(names), color=_COLOURS[name], label=label)
        panel.bar_label(bars, fmt="%.2f", padding=3, fontsize=7, bbox={"color": "white", "pad": 0.2})

    engine = results[0].engine
    panel.set_title(f"{engine.name}\n{engine.hardware}", loc="left")
    panel.set_yticks(range(len(results)), [result.case.label for result in results])
    panel.set_ylim(len(results) - 0.5, -0.5)
    panel.set_xlabel("gpudnn's speed over the peer's (above 1, gpudnn is faster)")
    panel.axvline(1, color="black", linewidth=0.8, linestyle="--")
    panel.margins(x=0.1)
    panel.spines[["top", "right"]].set_visible(False)
    if names:
        panel.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0, fontsize=8)
