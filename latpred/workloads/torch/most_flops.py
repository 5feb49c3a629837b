"""The most arithmetic that an unknown operator's shapes suggest, for its interval's upper end."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from latpred.ops.aten.tensors import Tensor

# They go a column at a time, and may last so many products of their size. Rules of thumb.
_FACTORISATIONS = {re.compile("svd|eig"): 500, re.compile("linalg|cholesky|solve|qr"): 20}
_PACKED_VALUES = {"uint8": 2, "int8": 2, "int32": 8, "uint32": 8}  # of four bits, in an element
_WIDEST_HEAD = 576  # that of latent attention


def most_flops(operator: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> float:
    matrices = [x for x in inputs if len(x.sizes) > 1]
    results = [x for x in outputs if len(x.sizes) > 1]
    for kind, products in _FACTORISATIONS.items():
        if matrices and kind.search(operator):
            return products * 2.0 * matrices[0].numel * min(matrices[0].sizes[-2:])
    if len(matrices) < 2:
        return 0.0
    return max(
        _as_product(matrices, results), _as_convolution(matrices, results), _as_attention(matrices)
    )


def _as_product(matrices: list[Tensor], results: list[Tensor]) -> float:
    """Matrices of MK, KN and MN values take 2MNK, whichever of them is which."""
    sizes = [x.numel * _PACKED_VALUES.get(x.dtype, 1) for x in matrices]
    sizes = sorted([*sizes, *(x.numel for x in results)], reverse=True)
    return 2 * math.sqrt(math.prod(sizes[:3])) if len(sizes) > 2 else 0.0


def _as_convolution(matrices: list[Tensor], results: list[Tensor]) -> float:
    """Each value of the result takes one whole filter."""
    images, filters = (x.sizes for x in matrices[:2])
    result = results[0].sizes if results else ()
    if not len(images) == len(filters) == len(result) > 2 or images == filters:
        return 0.0
    channels_match = images[1] == filters[1] and result[:2] == (images[0], filters[0])
    return 2.0 * math.prod(result) * math.prod(filters[1:]) if channels_match else 0.0


def _as_attention(matrices: list[Tensor]) -> float:
    """Each query meets every key, in two products. Tokens may stand before or after the heads."""
    heads = [x for x in matrices if len(x.sizes) > 2 and x.sizes[-1] <= _WIDEST_HEAD]
    if len(heads) < 3 or heads[0].sizes[-1] != heads[1].sizes[-1]:
        return 0.0
    return 4.0 * heads[0].numel * max(heads[1].sizes[-3:-1])
