"""Task-aligned assignment, and the loss of today's YOLO heads that is built on it."""

from fastdet.ops.task_aligned.assignment import Assignment, assign_task_aligned
from fastdet.ops.task_aligned.loss import TaskAlignedTerms, task_aligned_loss

__all__ = ["Assignment", "TaskAlignedTerms", "assign_task_aligned", "task_aligned_loss"]
