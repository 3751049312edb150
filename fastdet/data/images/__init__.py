"""Pixels: decoding, resizing and augmenting images."""
