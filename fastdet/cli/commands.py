"""Every command but `train`: each hands its options to one Python function and prints the result."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from fastdet.cli.options import (
    AsJson,
    BatchSize,
    ClassAgnostic,
    Classes,
    Data,
    DataFormat,
    Device,
    IouThreshold,
    MaxDetections,
    MinScore,
    Overwrite,
    Precision,
    Run,
    Tile,
    TileOverlap,
)
from fastdet.errors import FastdetError
from fastdet.wording import counted

_MAX_CAPPED_LINES = 10


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: runs/demo, numbered if that exists.")] = None,
    minutes: Annotated[float | None, Option(help="How long to train. Default: half a minute.")] = None,
) -> None:
    """Train and show a small detector, offline.

    It learns generated shapes, is scored, and has its detections drawn. Then the kernels are timed.

    \b
    Example: fastdet demo --out runs/demo
    """
    from fastdet.demo import run_demo

    print(run_demo(out, minutes=minutes))


def check(
    data: Data,
    model: Annotated[Literal["ssd300", "yolov1"], Option(help="Count the truths it cannot represent.")] = "ssd300",
    backbone: Annotated[str | None, Option(help="The backbone, on which ssd300's priors depend.")] = None,
    grid_size: Annotated[int, Option(help="yolov1's cells per side.")] = 7,
    samples: Annotated[Path | None, Option(metavar="PICTURE", help="Draw training images and their boxes.")] = None,
    augmentation: Annotated[
        Literal["none", "gentle", "ssd", "yolo"], Option(help="Draw the samples as this augmentation varies them.")
    ] = "none",
    format: DataFormat = None,
    train_split: Annotated[str | None, Option(help="The split to train on, if not the usual one.")] = None,
    seed: Annotated[int, Option(min=0, help="Chooses the samples and any held-out images.")] = 0,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """List a data set's classes, counts and problems. Exits with 0 if it can be trained on.

    \b
    Example: fastdet check my_data --samples samples.jpg --augmentation ssd
    """
    _check_new(samples, overwrite)
    from fastdet.data import check_dataset
    from fastdet.preview import count_unrepresentable, draw_samples

    report = check_dataset(data, format=format, train_split=train_split, seed=seed)
    facts, text = report.to_json(), str(report)
    if report.trainable and report.dataset is not None:
        images = report.dataset.for_training()[0]
        unfit = count_unrepresentable(images, model, backbone=backbone, grid_size=grid_size)
        facts["unrepresentable"], text = unfit._asdict(), f"{text}\n{unfit}"
        if samples is not None:
            draw_samples(images, samples, augmentation=augmentation, seed=seed)
            text += f"\nDrew samples in {samples}"
    print(json.dumps(facts) if as_json else text)
    if not report.trainable:
        raise FastdetError(f"{data} cannot be trained on: {next(p for p in report.problems if p.fatal)}")


def evaluate(
    run: Run,
    data: Data,
    split: Annotated[str, Option(help="The split to score.")] = "val",
    format: DataFormat = None,
    report: Annotated[Path | None, Option(metavar="DIR", help="Write a page of the model's mistakes.")] = None,
    threshold: Annotated[
        float | None, Option(help="The score for precision, recall, F1 and the report. Default: the model's.")
    ] = None,
    curves: Annotated[Path | None, Option(metavar="PICTURE", help="Plot each class's precision and recall.")] = None,
    coco_results: Annotated[Path | None, Option(metavar="JSON", help="Save the detections in COCO's format.")] = None,
    min_score: MinScore = 0.01,
    iou_threshold: IouThreshold = None,
    max_detections: MaxDetections = None,
    class_agnostic: ClassAgnostic = None,
    tile: Tile = None,
    tile_overlap: TileOverlap = None,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: BatchSize = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Score a model under the COCO and Pascal VOC protocols.

    \b
    Example: fastdet eval runs/first my_data --split test --report report
    """
    _check_new(curves, overwrite)
    _check_new(coco_results, overwrite)
    if curves is not None and coco_results is not None and curves.resolve() == coco_results.resolve():
        raise FastdetError("--curves and --coco-results name the same file")
    from fastdet import evaluation, hardware

    hardware.keep_freed_memory()
    scores = evaluation.evaluate(
        run,
        data,
        split,
        format=format,
        coco_results=coco_results,
        threshold=threshold,
        report=report,
        overwrite=overwrite,
        min_score=min_score,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
        class_agnostic=class_agnostic,
        tile=tile,
        tile_overlap=tile_overlap,
        device=device,
        precision=precision,
        batch_size=batch_size,
    )
    print(json.dumps({"split": split, **scores.to_dict()}) if as_json else evaluation.format_scores(scores))
    if curves is not None:
        evaluation.plot_curves(scores, curves)
    if report is not None:
        print(f"Wrote the report to {report / evaluation.page.PAGE_FILE}", file=sys.stderr)


def predict(
    run: Run,
    paths: Annotated[list[Path], Argument(help="Images, videos or folders of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the pictures and detections.json.")],
    min_score: Annotated[
        float | None, Option(help="Keep detections that score above this. Default: the model's best in validation.")
    ] = None,
    iou_threshold: IouThreshold = None,
    max_detections: MaxDetections = None,
    classes: Classes = None,
    class_agnostic: ClassAgnostic = None,
    tile: Tile = None,
    tile_overlap: TileOverlap = None,
    pictures: Annotated[bool, Option(help="Draw the boxes.")] = True,
    captions: Annotated[bool, Option(help="Write names and scores where they hide no object.")] = True,
    labels: Annotated[
        Literal["yolo", "voc", "coco"] | None, Option(help="Also write DIR/prelabels, a data set to correct.")
    ] = None,
    coco: Annotated[bool, Option("--coco", help="Also write coco_results.json, with names for ids.")] = False,
    ids_from: Annotated[Path | None, Option(metavar="DATA", help="As --coco, with this data set's ids.")] = None,
    format: DataFormat = None,
    device: Device = "auto",
    precision: Precision = "auto",
    batch_size: BatchSize = None,
    overwrite: Overwrite = False,
) -> None:
    """Find objects in images and videos. Exits with 1 if a file could not be read; the rest are still done.

    \b
    Example: fastdet predict runs/first photos/ clip.mp4 --out found
    """
    from fastdet import hardware, prediction

    predictor = prediction.load(
        run,
        min_score=min_score,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
        classes=classes,
        class_agnostic=class_agnostic,
        tile=tile,
        tile_overlap=tile_overlap,
        device=device,
        precision=precision,
        batch_size=batch_size,
    )
    if predictor.framing.tile is None:  # A huge image's memory would be kept too, and seldom fit the next.
        hardware.keep_freed_memory()
    report = prediction.predict_files(
        predictor,
        paths,
        out,
        pictures=pictures,
        captions=captions,
        labels=labels,
        coco=coco,
        ids_from=ids_from,
        format=format,
        overwrite=overwrite,
    )
    if report.capped:
        files = [f"\n  {file}" for file in report.capped]
        if len(files) > _MAX_CAPPED_LINES:
            files[_MAX_CAPPED_LINES:] = [f"\n  and {len(files) - _MAX_CAPPED_LINES:,} more"]
        cap, advice = f"{predictor.max_detections:,} detections", "raise --max-detections"
        if predictor.caps_each_tile:
            cap, advice = f"{cap} in a tile", "give --max-detections, with room for a whole image"
        print(f"These hit the cap of {cap}, so objects may be missing; {advice}:{''.join(files)}", file=sys.stderr)
    done = [counted(report.images, "image")] if report.images or not report.frames else []
    if report.frames:
        done.append(f"{counted(sum(report.frames.values()), 'frame')} of {counted(len(report.frames), 'file')}")
    print(f"{counted(report.detections, 'detection')} in {' and '.join(done)}, listed in {report.detections_path}")
    if report.prelabels_path:
        print(f"Pre-labels, made by the model and yet to be corrected, are in {report.prelabels_path}")
    if not report.detections and (report.images or report.frames):
        print(
            f"Nothing scored above --min-score {predictor.min_score:.3g}. The best score was {report.best_score:.3g}."
        )
    for failure in report.failures:
        print(f"Error: {failure}", file=sys.stderr)
    if report.failures:
        raise Exit(1)


def export(
    run: Annotated[Path, Argument(help="A run folder or a weights file.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    min_score: MinScore = 0.01,
    iou_threshold: IouThreshold = None,
    max_detections: MaxDetections = None,
    classes: Classes = None,
    class_agnostic: ClassAgnostic = None,
    tile: Tile = None,
    tile_overlap: TileOverlap = None,
    int8: Annotated[bool, Option("--int8", help="Quantise the network, and print AP before and after.")] = False,
    data: Annotated[Path | None, Option(help="For --int8: the data set to calibrate on and to score.")] = None,
    format: DataFormat = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one ONNX file, from pixels to final boxes.

    \b
    Example: fastdet export runs/first --out model.onnx
    """
    _check_new(out, overwrite)
    from fastdet.export import export_onnx

    report = export_onnx(
        run,
        out,
        min_score=min_score,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
        classes=classes,
        class_agnostic=class_agnostic,
        tile=tile,
        tile_overlap=tile_overlap,
        int8=int8,
        data=data,
        format=format,
    )
    if report is not None:
        print(report)
    print(f"Wrote {out}")


def info(as_json: AsJson = False) -> None:
    """Show versions and backends, and why any is missing.

    \b
    Example: fastdet info
    """
    from fastdet.environment import describe_environment, format_environment

    facts = describe_environment()
    print(json.dumps(facts) if as_json else format_environment(facts))


def _check_new(file: Path | None, overwrite: bool) -> None:
    """Refuses an output file that cannot or must not be written, before the work that fills it."""
    if file is None:
        return
    if file.is_dir():
        raise FastdetError(f"{file} is a folder; give the name of a file")
    if os.path.lexists(file) and not overwrite:
        raise FastdetError(f"{file} already exists; choose another name, or replace it with --overwrite")
    if not file.parent.is_dir():
        raise FastdetError(f"Cannot write {file}: the folder {file.parent} does not exist")
