"""Exporting a detector as one ONNX file, from pixels to final boxes."""

from fastdet.export.onnx_file import export_onnx

__all__ = ["export_onnx"]
