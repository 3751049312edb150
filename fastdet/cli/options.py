"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fastdet.training.settings import FORMAT_HELP, Format

Run = Annotated[Path, Argument(help="A run folder, a weights file or an exported ONNX file.")]
Data = Annotated[Path, Argument(help="A data set: Pascal VOC, COCO, YOLO, LabelMe, CVAT or CSV.")]
DataFormat = Annotated[Format | None, Option(help=FORMAT_HELP)]

AsJson = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output files that exist.")]

MinScore = Annotated[float, Option(help="Keep detections that score above this.")]
IouThreshold = Annotated[
    float | None, Option(help="NMS drops a box that overlaps a better one of its class by more. Default: the model's.")
]
MaxDetections = Annotated[
    int | None, Option(help="The most detections for one image. Default: the model's, which is for each tile.")
]
Classes = Annotated[list[str] | None, Option(metavar="NAME,NAME", help="Detect only these classes.")]
ClassAgnostic = Annotated[bool | None, Option(help="NMS keeps one box for an object, whatever its classes.")]
Tile = Annotated[
    str | None, Option(metavar="SIZE", help="Tiles of this size in pixels, or 0 for none. Default: the model's.")
]
TileOverlap = Annotated[float | None, Option(help="The share of a tile that the next shows too. Default: the model's.")]

Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, ...")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"], Option(help="auto takes a half where the hardware has one.")
]
BatchSize = Annotated[int | None, Option(help="Images per step. Default: by the device.")]
