"""Says whether two runs of a module differ by more than rounding could explain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from .._routing.noise import Noise

# How much larger one batch is made than another, to expose a statistic such as a dynamic
# quantisation range. No power of two, which floating-point formats would not notice.
LOUDER = 23.0


def rounding_in(module: nn.Module, result: Tensor) -> float:
    dtypes = {result.dtype, torch.float32, *(parameter.dtype for parameter in module.parameters())}
    if torch.is_autocast_enabled(result.device.type):
        dtypes.add(torch.get_autocast_dtype(result.device.type))
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)


def close(actual: Tensor, expected: Tensor, module: nn.Module) -> bool:
    """For results that may have been summed in another order."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    # The floor leaves room for TF32. What a probe looks for is of the order of the result itself.
    tolerance = min(max(4 * rounding_in(module, actual), 2e-3), 4e-2)
    error = (actual.float() - expected.float()).abs().max()
    return bool(error <= tolerance * expected.float().abs().max())


def roughly_close(actual: Tensor, expected: Tensor, module: nn.Module) -> bool:
    """For extreme inputs, which may overflow, and whose rounding a steep function magnifies."""
    tolerance = min(max(8 * rounding_in(module, actual), 5e-3), 6e-2)
    finite = actual.isfinite() & expected.isfinite()
    actual, expected = (each.where(finite, 0).float() for each in (actual, expected))
    return not bool((actual - expected).abs().sum() > tolerance * expected.abs().sum())


def unmoved(actual: Tensor, expected: Tensor, module: nn.Module) -> bool:
    """For runs with the same shapes, which round alike. So it can be strict even in bfloat16."""
    tolerance = min(max(rounding_in(module, actual) / 2, 1e-4), 4e-3)
    error = (actual.float() - expected.float()).abs().sum()
    return not bool(error > tolerance * expected.float().abs().sum())


def gradients_of(results: Sequence[Tensor], leaves: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """For a made-up gradient of the results, and then for zero, which leaves what is injected."""
    for scale in (1.0, 0.0):
        noise = Noise(results[0].device)
        given = [noise.rows(tuple(r.shape), r.dtype, signed=True) * scale for r in results]
        used = [at for at, result in enumerate(results) if result.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if used and leaves:
            outputs, seeds = [results[at] for at in used], [given[at] for at in used]
            found = torch.autograd.grad(
                outputs, leaves, seeds, retain_graph=True, allow_unused=True
            )
        yield [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]


def gradients_close(actual: Tensor, expected: Tensor, module: nn.Module, parts: int = 1) -> bool:
    """Each of the `parts` of dimension 0, which are experts, is judged by itself."""
    if not expected.numel():
        return True
    tolerance = min(max(16 * rounding_in(module, actual), 5e-3), 0.125)
    error, size = (
        torch.stack([torch.linalg.vector_norm(part.float()) for part in each.reshape(parts, -1)])
        for each in (actual - expected, expected)
    )
    return not bool((error > tolerance * (size + size.mean() / 4) + 1e-5).any())


def alike(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], inputs: Sequence[Tensor], module: nn.Module
) -> bool:
    """Whether two runs have the same results, and give `inputs` the same gradients."""
    if not all(close(a, b, module) for a, b in zip(ours, theirs, strict=True)):
        return False
    leaves = [leaf for leaf in inputs if leaf.requires_grad]
    pairs = zip(gradients_of(ours, leaves), gradients_of(theirs, leaves), strict=True)
    return all(gradients_close(a, b, module) for pair in pairs for a, b in zip(*pair, strict=True))
