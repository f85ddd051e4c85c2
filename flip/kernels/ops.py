"""The functions of csrc/flip.h as torch custom ops, so that profilers, dispatch modes and meta tensors see them.

An op takes the library's path and then the C function's arguments but for the stream, which is torch's current one.
A tensor with two axes goes as a FlipMatrix, any other as a pointer. Nothing is checked here: see native.py.
"""

import ctypes
from functools import cache, partial

import torch
from torch import Tensor

MATRIX_TYPES = {torch.float32: 0, torch.bfloat16: 1}

_NORMS = "Tensor(a!)? partials, int parts, Tensor(b!) squared_norms, Tensor(c!) ceilings"
SCHEMAS = {
    "update": "Tensor(a!) weights, Tensor(b!) gradient, Tensor(c!)? first_moment, Tensor(d!)? second_moment, "
    "int count, Tensor update",
    "gram_norms": f"Tensor inputs, Tensor output_grads, Tensor offsets, int examples, bool bias, {_NORMS}",
    "embedding_norms": f"Tensor ids, Tensor output_grads, Tensor offsets, int examples, int padding_id, {_NORMS}",
    "layer_norm_grads": "Tensor inputs, Tensor means, Tensor inverse_deviations, Tensor output_grads, Tensor offsets, "
    "int examples, Tensor(a!) grads",
    "add_linear_norms": "Tensor(a!) totals, Tensor inputs, Tensor output_grads, Tensor offsets, int examples, "
    "bool bias, Tensor? squared_norms, Tensor? ceilings, int known, float cancellation_limit, float gram_rounding, "
    "float sum_rounding, Tensor(b!) partials, int parts",
    "add_squares": "Tensor(a!) totals, Tensor grads",
    "clip_factors": "Tensor squared_norms, int examples, float clip_norm, float inflation, Tensor(a!) factors",
    "weigh_rows": "Tensor(a!) matrix, Tensor factors, Tensor? owners, Tensor(b!)? scaled, Tensor(c!)? sums, "
    "Tensor(d!)? partials, int parts",
    "add_embedding_grads": "Tensor(a!) table, Tensor sorted_ids, Tensor order, Tensor output_grads, Tensor factors, "
    "Tensor owners, int padding_id, Tensor(b!) partials, int parts",
}


class _FlipMatrix(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in ("rows", "width", "type")))


@cache
def open_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.flip_status_text.restype = ctypes.c_char_p
    return library


def _run(name: str, path: str, first: Tensor, *others: Tensor | float | None) -> None:
    library = open_library(path)
    call = partial(getattr(library, f"flip_{name}"), *map(_for_c, (first, *others)))
    if first.is_cuda:
        with torch.cuda.device(first.device):
            status = call(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    else:
        status = call(None)
    if status:
        raise RuntimeError(f"the kernel {name} failed: {library.flip_status_text(status).decode()}")


def _for_c(value: Tensor | float | None) -> object:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_double(value)
    if value.dim() == 2:
        return _FlipMatrix(value.data_ptr(), *value.shape, MATRIX_TYPES[value.dtype])
    return ctypes.c_void_p(value.data_ptr())


# torch.library.custom_op would do too, at several times the cost for each call.
_OPS = torch.library.Library("flip", "DEF")
for _name, _schema in SCHEMAS.items():
    _OPS.define(f"{_name}(str library, {_schema}) -> ()")
    _OPS.impl(_name, partial(_run, _name), "CompositeExplicitAutograd")
    _OPS.impl(_name, lambda *_: None, "Meta")
