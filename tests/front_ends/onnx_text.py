"""Models in ONNX's text syntax."""

import numpy as np
import onnx


def parsed(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "other" : 1]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model
