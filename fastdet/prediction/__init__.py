"""Running a saved detector on images, folders and video."""

from fastdet.prediction.postprocess import to_pixels
from fastdet.prediction.prediction import Prediction
from fastdet.prediction.predictor import Predictor, load
from fastdet.prediction.saving import PredictionReport, predict_files

__all__ = ["Prediction", "PredictionReport", "Predictor", "load", "predict_files", "to_pixels"]
