"""Shows a quantised checkpoint as a plain one. transformers converts each piece as it is read."""

from __future__ import annotations

import abc
import functools
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import refusal
from .._sharding.packed import Piece
from .tensor_files import TensorFiles


def open_tensors(
    folder: Path, settings: Mapping[str, Any] | None, dtype: torch.dtype | None
) -> TensorFiles:
    """`settings` is the config's `quantization_config`."""
    if not settings:
        files = TensorFiles(folder)
        if scales := [key for key in files.shapes if key.endswith("weight_scale_inv")]:
            raise refusal(
                str(folder),
                f"it has scales such as `{scales[0]}`, and its config no `quantization_config`",
                "Use the config that it was published with",
            )
        return files
    method = getattr(settings.get("quant_method"), "value", settings.get("quant_method"))
    kind = {"fp8": Fp8Files, "mxfp4": Mxfp4Files}.get(method or "")
    if kind is None:
        raise refusal(
            str(folder),
            f"the checkpoint is quantised ({method}), in a format that cannot be read by expert",
            "Load an unquantised, FP8 or MXFP4 checkpoint; `quantization_config` can make it 4-bit",
        )
    return kind(folder, settings, dtype or torch.bfloat16)


class QuantizedFiles(TensorFiles, abc.ABC):
    quantized: set[str]  # The keys that have a `piece`.

    @abc.abstractmethod
    def piece(self, key: str, rows: slice | None) -> Piece:
        """What `read` would dequantise."""

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        return self.piece(key, rows).decoded() if key in self.quantized else super().read(key, rows)


class Fp8Files(QuantizedFiles):
    """`KEY` holds FP8 numbers, and `KEY_scale_inv` a factor for each block of them."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(folder)
        module = importlib.import_module("transformers.integrations.finegrained_fp8")
        if not hasattr(module, "Fp8Dequantize"):
            raise refusal(
                str(folder), "this transformers cannot dequantise FP8", "Upgrade to transformers 5"
            )
        self._converter, self.dtype = module.Fp8Dequantize(None), dtype
        self._block = settings.get("weight_block_size") or (0, 0)
        self.quantized = {key for key in self.shapes if f"{key}_scale_inv" in self.shapes}
        for key in self.quantized:
            del self.shapes[f"{key}_scale_inv"]
        for key in self.shapes:
            if self.formats[key].startswith("F8") and key not in self.quantized:
                raise refusal(
                    str(folder),
                    f"`{key}` is stored in FP8 without `{key}_scale_inv`",
                    "Load a checkpoint with a scale for each block, or an unquantised one",
                )

    def piece(self, key: str, rows: slice | None) -> Piece:
        values, shape = TensorFiles.read(self, key, rows), self.shapes[key]
        scales = TensorFiles.read(self, f"{key}_scale_inv")
        scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.dim()))
        block = [self._block_length(key, scales, dim) for dim in (-2, -1)]
        if len(shape) > 2:
            scales, rows = scales.expand(*shape[:-2], -1, -1)[rows or ...], None
        decode = functools.partial(_from_fp8, self._converter, self.dtype, block, rows)
        return Piece((values, scales), decode)

    def _block_length(self, key: str, scales: Tensor, dim: int) -> int:
        length, count, stated = self.shapes[key][dim], scales.shape[dim], int(self._block[dim])
        if stated and -(-length // stated) == count:
            return min(stated, length)
        if length % count:
            raise refusal(
                f"`{key}`",
                f"scales of the shape {tuple(scales.shape)} do not fit {self.shapes[key]}",
                "Check `weight_block_size` in the config",
            )
        return length // count


def _from_fp8(
    converter: Any, dtype: Any, block: list[int], rows: slice | None, values: Tensor, scales: Tensor
) -> Tensor:
    (height, width), (count, length) = block, values.shape[-2:]
    scales = scales.float() if scales.is_floating_point() else scales
    # The converter takes the blocks to be of equal size, and the last may be cut short.
    # So it gets scales for each row, and rows that are filled up to whole blocks.
    scales = scales.repeat_interleave(height, -2)[rows or ...][..., :count, :]
    if missing := width * scales.shape[-1] - length:
        values = torch.nn.functional.pad(values.float(), (0, missing))
    inputs = {"of.weight": [values], "of.weight_scale_inv": [scales]}
    made: Tensor = converter.convert(inputs)["of.weight"][0]
    return made[..., :length].to(dtype)


class Mxfp4Files(QuantizedFiles):
    """`KEY_blocks` holds two numbers in a byte, and `KEY_scales` an exponent for each block."""

    def __init__(self, folder: Path, _settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(folder)
        module = importlib.import_module("transformers.integrations.mxfp4")
        self._convert, self.dtype = module.convert_moe_packed_tensors, dtype
        stems = {key.rpartition("_")[0] for key in self.shapes}
        self.quantized = {s for s in stems if {f"{s}_blocks", f"{s}_scales"} <= self.shapes.keys()}
        for key in self.quantized:
            experts, outputs, blocks, block_bytes = self.shapes.pop(f"{key}_blocks")
            del self.shapes[f"{key}_scales"]
            self.shapes[key] = experts, 2 * blocks * block_bytes, outputs

    def piece(self, key: str, rows: slice | None) -> Piece:
        stored = (TensorFiles.read(self, f"{key}_{part}", rows) for part in ("blocks", "scales"))
        return Piece(tuple(stored), self._convert)
