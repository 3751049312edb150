"""Running a saved detector on images, folders and video."""

from fastdet.prediction.postprocess import to_pixels

__all__ = ["to_pixels"]
