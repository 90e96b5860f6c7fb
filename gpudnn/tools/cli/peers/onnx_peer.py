"""ONNX Runtime on the CPU."""

from __future__ import annotations

from functools import partial

import onnxruntime

from gpudnn.tools.cli.peers.onnx_graph import Session, variants_in


def session(path_or_bytes: str | bytes, threads: int) -> Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it spins through the next one's turn
    return partial(onnxruntime.InferenceSession(path_or_bytes, options, providers=["CPUExecutionProvider"]).run, None)


variants = partial(variants_in, session)
