"""Scores for people: a table, and a plot of precision against recall."""

import sys
import warnings
from pathlib import Path

from fastdet.data import IMAGE_SUFFIXES
from fastdet.data.own_files import mark_as_own
from fastdet.drawing import class_colour
from fastdet.errors import FastdetError
from fastdet.evaluation.scores import Scores
from fastdet.files import atomic_write
from fastdet.wording import counted

_LEGEND_ROWS = 27


def format_scores(scores: Scores) -> str:
    """The figures of each class, their means, and the 12 COCO figures."""
    width = max(map(len, ["class", *scores.per_class]))

    def line(name: str, objects: object, *cells: str) -> str:
        return f"{name:<{width}}  {objects:>7}" + "".join(f"{cell:>15}" for cell in cells)

    lines = [line("class", "objects", "COCO AP", "COCO AP50", "VOC all-point", "VOC 11-point")]
    for name, row in scores.per_class.items():
        lines.append(line(name, row.objects, *map(_figure, (row.ap, row.ap50, row.voc_ap, row.voc_ap_11point))))
    means = (scores.ap, scores.ap50, scores.voc_map, scores.voc_map_11point)
    lines.append(line("mean", "", *map(_figure, means)))

    figures = [f"{name.upper()[:2] + name[2:].replace('_', ' '):<10}{_figure(x):>5}" for name, x in scores.coco.items()]
    raised = (
        "" if scores.coco_limit == 100 else f"; AP counts up to {scores.coco_limit:,} detections per image and class"
    )
    lines += ["", f"COCO protocol, {counted(scores.images, 'image')}{raised}"]
    lines += ["     ".join(figures[start : start + 3]) for start in range(0, len(figures), 3)]
    if best := scores.curve.best_f1():
        lines += [
            "",
            f"Best F1 at IoU 0.5, over all classes: {best.f1:.3f}, with a minimum score of {best.min_score:.3g}",
        ]
    return "\n".join(lines)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def plot_curves(scores: Scores, path: str | Path) -> None:
    """Saves each class's precision-recall curve, in the format that the suffix names (png, svg, pdf...)."""
    from matplotlib.figure import Figure

    path = Path(path)
    figure = Figure(figsize=(6, 5))
    file_format = path.suffix[1:].lower()
    if file_format not in figure.canvas.get_supported_filetypes():
        raise FastdetError(f"Cannot write {path}: give the plot a name that ends in .png, .svg or .pdf")

    axes = figure.add_subplot(xlabel="Recall", ylabel="Precision", xlim=(0, 1.01), ylim=(0, 1.02))
    axes.set_title(f"Pascal VOC protocol at IoU 0.5: all-point mAP {scores.voc_map:.3f}")
    axes.grid(alpha=0.3)
    lines = [
        axes.plot(row.curve.recall, row.curve.precision, color=[part / 320 for part in class_colour(index)])[0]
        for index, row in enumerate(scores.per_class.values())
    ]
    captions = [f"{row.voc_ap:.3f}  {name}" for name, row in scores.per_class.items()]
    columns = 1 + len(lines) // _LEGEND_ROWS
    legend = axes.legend(lines, captions, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", ncols=columns)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A class name with dollar signs is no formula.
    with atomic_write(path) as temporary, warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(temporary, format=file_format, dpi=150, bbox_inches="tight")
        if path.suffix.lower() in IMAGE_SUFFIXES:
            mark_as_own(temporary)
    if any("Glyph" in str(warning.message) for warning in caught):  # matplotlib warns once per letter
        print(f"Note: the font lacks letters of some class names, so {path} shows boxes for them.", file=sys.stderr)
