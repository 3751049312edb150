"""Scores for people: a table, and a plot of precision against recall."""

import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

from fastdet.data import IMAGE_SUFFIXES
from fastdet.data.own_files import mark_as_own
from fastdet.drawing import class_colour
from fastdet.drawing.text import fonts_for
from fastdet.errors import FastdetError
from fastdet.evaluation.scores import Scores
from fastdet.files import atomic_write
from fastdet.wording import counted

_LEGEND_ROWS = 27


def format_scores(scores: Scores) -> str:
    """The figures of each class, their means, and the 12 COCO figures."""
    width = max(map(len, ["class", *scores.per_class]))

    titles = ("COCO AP", "COCO AP50", "VOC all-point", "VOC 11-point", "precision", "recall", "F1")

    def line(name: str, objects: object, cells: Iterable[str]) -> str:
        columns = (f"{cell:>{max(len(title), 5)}}" for title, cell in zip(titles, cells, strict=False))
        return "  ".join([f"{name:<{width}}", f"{objects:>7}", *columns])

    lines = [line("class", "objects", titles)]
    for name, row in scores.per_class.items():
        own = (row.ap, row.ap50, row.voc_ap, row.voc_ap_11point, row.precision, row.recall, row.f1)
        lines.append(line(name, row.objects, map(_figure, own)))
    lines.append(line("mean", "", map(_figure, (scores.ap, scores.ap50, scores.voc_map, scores.voc_map_11point))))

    figures = [f"{name.upper()[:2] + name[2:].replace('_', ' '):<10}{_figure(x):>5}" for name, x in scores.coco.items()]
    raised = (
        "" if scores.coco_limit == 100 else f"; AP counts up to {scores.coco_limit:,} detections per image and class"
    )
    lines += ["", f"COCO protocol, {counted(scores.images, 'image')}{raised}"]
    lines += ["     ".join(figures[start : start + 3]) for start in range(0, len(figures), 3)]
    lines += [
        "",
        f"Precision, recall and F1 are at IoU 0.5, with a minimum score of {scores.threshold:.3g}",
        f"Over all classes: precision {scores.precision:.3f}, recall {scores.recall:.3f}, F1 {scores.f1:.3f}",
    ]
    if best := scores.curve.best_f1():
        lines.append(
            f"Best F1 at IoU 0.5, over all classes: {best.f1:.3f}, with a minimum score of {best.min_score:.3g}"
        )
    return "\n".join(lines)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def plot_curves(scores: Scores, path: str | Path) -> None:
    """Saves each class's precision-recall curve, in the format that the suffix names (png, svg, pdf...)."""
    from matplotlib.figure import Figure
    from matplotlib.font_manager import fontManager, get_font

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
        fonts = fonts_for(text.get_text()) or ()
        if len(fonts) > 1:
            for font in fonts[1:]:
                fontManager.addfont(font)
            text.set_fontfamily([get_font(font).family_name for font in fonts])
    with atomic_write(path) as temporary, warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(temporary, format=file_format, dpi=150, bbox_inches="tight")
        if path.suffix.lower() in IMAGE_SUFFIXES:
            mark_as_own(temporary)
    if any("Glyph" in str(warning.message) for warning in caught):  # matplotlib warns once per letter
        print(f"Note: every font lacks letters of some class names, so {path} shows boxes for them.", file=sys.stderr)
