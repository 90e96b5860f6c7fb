"""Runs ONNX models on the arrays of dpnp, CuPy, torch and NumPy. It needs the extra `onnx`.

model = gpudnn.onnx.load("resnet50.onnx")
(logits,) = model(images)
"""

from gpudnn.onnx.backend import Backend
from gpudnn.onnx.model import Model, load

__all__ = ["Backend", "Model", "load"]
