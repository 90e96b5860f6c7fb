"""OpenVINO on the CPU, which is oneDNN with its weights packed."""

from __future__ import annotations

from functools import partial

import openvino

from gpudnn.tools.cli.peers.onnx_graph import Session, variants_in

# Left to itself, it computes f32 in bf16 where the CPU has that, and leaves some cores idle.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True}
_SETTINGS |= {"ENABLE_CPU_PINNING": False}  # which would pin the caller's thread for the other contenders too


def session(path_or_bytes: str | bytes, threads: int) -> Session:
    """Its outputs last until its next call."""
    core, settings = openvino.Core(), _SETTINGS | {"INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(core.read_model(path_or_bytes), "CPU", settings).create_infer_request()
    return lambda inputs: [*request.infer(inputs, share_inputs=True, share_outputs=True).values()]


variants = partial(variants_in, session)
