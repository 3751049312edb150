"""Labelled boxes on RGB images, and sheets of such images."""

from fastdet.drawing.boxes import class_colour, draw_boxes, draw_in_place
from fastdet.drawing.pictures import PICTURE_SUFFIXES, save_picture, tile

__all__ = ["PICTURE_SUFFIXES", "class_colour", "draw_boxes", "draw_in_place", "save_picture", "tile"]
