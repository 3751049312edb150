"""COCO and Pascal VOC figures, for a saved model or for any detector's outputs."""

from fastdet.evaluation.report import format_scores, plot_curves
from fastdet.evaluation.runs import evaluate
from fastdet.evaluation.scores import ClassScores, Scores, score_detections
from fastdet.evaluation.voc import Curve

__all__ = ["ClassScores", "Curve", "Scores", "evaluate", "format_scores", "plot_curves", "score_detections"]
