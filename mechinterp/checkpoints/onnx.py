"""Running ONNX graphs on the cores that torch was given."""

from typing import Any

import torch

from mechinterp.errors import UserError


def session_of(graph: bytes, name: str) -> Any:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except (errors.InvalidProtobuf, errors.InvalidArgument, errors.InvalidGraph, errors.Fail) as error:
        raise UserError(f"{name} is damaged or is not an ONNX model.") from error
