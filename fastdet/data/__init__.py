"""Reading labelled images in any common layout, and feeding them to a model."""

from fastdet.data.class_names import read_class_names
from fastdet.data.dataset import DetectionDataset, collate
from fastdet.data.files import IMAGE_SUFFIXES
from fastdet.data.images.augmentation import Augmentation, SSDAugmentation, YoloAugmentation
from fastdet.data.images.decoding import read_image, resize_image
from fastdet.data.images.views import View
from fastdet.data.problems import DatasetError, Problem
from fastdet.data.reading import read_dataset
from fastdet.data.records import Record, Split
from fastdet.data.report import DatasetReport, check_dataset
from fastdet.data.splits.division import LabelledImages

__all__ = [
    "IMAGE_SUFFIXES",
    "Augmentation",
    "DatasetError",
    "DatasetReport",
    "DetectionDataset",
    "LabelledImages",
    "Problem",
    "Record",
    "SSDAugmentation",
    "Split",
    "View",
    "YoloAugmentation",
    "check_dataset",
    "collate",
    "read_class_names",
    "read_dataset",
    "read_image",
    "resize_image",
]
