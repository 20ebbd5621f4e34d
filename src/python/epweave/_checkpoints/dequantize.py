"""Shows a quantised checkpoint as a plain one. transformers converts each piece as it is read."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import refusal
from .tensor_files import TensorFiles


def open_tensors(
    folder: Path, settings: Mapping[str, Any] | None, dtype: torch.dtype | None, *, wanted: bool
) -> TensorFiles:
    """`settings` is the config's `quantization_config`, and `wanted` the option `dequantize`."""
    if not settings:
        files = TensorFiles(folder)
        if scales := [key for key in files.shapes if key.endswith("weight_scale_inv")]:
            raise refusal(
                str(folder),
                f"it has scales such as `{scales[0]}`, and its config no `quantization_config`",
                "Use the config that it was published with, and pass dequantize=True",
            )
        return files
    method = getattr(settings.get("quant_method"), "value", settings.get("quant_method"))
    kind = {"fp8": Fp8Files, "mxfp4": Mxfp4Files}.get(method or "")
    if kind is None or not wanted:
        raise refusal(
            str(folder),
            f"the checkpoint is quantised ({method}), and quantised experts cannot be sliced",
            "Pass dequantize=True" if kind else "Load an unquantised, FP8 or MXFP4 checkpoint",
        )
    return kind(folder, settings, dtype or torch.bfloat16)


class Fp8Files(TensorFiles):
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
        self._scaled = {key for key in self.shapes if f"{key}_scale_inv" in self.shapes}
        for key in self._scaled:
            del self.shapes[f"{key}_scale_inv"]
        for key in self.shapes:
            if self.formats[key].startswith("F8") and key not in self._scaled:
                raise refusal(
                    str(folder),
                    f"`{key}` is stored in FP8 without `{key}_scale_inv`",
                    "Load a checkpoint with a scale for each block, or an unquantised one",
                )

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        values = super().read(key, rows)
        if key not in self._scaled:
            return values
        shape, scales = self.shapes[key], super().read(f"{key}_scale_inv")
        scales = scales.float() if scales.is_floating_point() else scales
        scales = scales.reshape(*scales.shape, *[1] * (len(shape) - scales.dim()))
        height, width = (self._block_length(key, scales, dim) for dim in (-2, -1))
        # The converter takes the blocks to be of equal size, and the last may be cut short.
        # So it gets scales for each row, and rows that are filled up to whole blocks.
        scales = scales.repeat_interleave(height, -2)[..., : shape[-2], :]
        scales = scales.expand(*shape[:-1], -1)[rows or ...]
        if missing := width * scales.shape[-1] - shape[-1]:
            values = torch.nn.functional.pad(values.float(), (0, missing))
        inputs = {"of.weight": [values], "of.weight_scale_inv": [scales]}
        made: Tensor = self._converter.convert(inputs)["of.weight"][0]
        return made[..., : shape[-1]].to(self.dtype)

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


class Mxfp4Files(TensorFiles):
    """`KEY_blocks` holds two numbers in a byte, and `KEY_scales` an exponent for each block."""

    def __init__(self, folder: Path, _settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__(folder)
        module = importlib.import_module("transformers.integrations.mxfp4")
        self._convert, self.dtype = module.convert_moe_packed_tensors, dtype
        stems = {key.rpartition("_")[0] for key in self.shapes}
        self._packed = {s for s in stems if {f"{s}_blocks", f"{s}_scales"} <= self.shapes.keys()}
        for key in self._packed:
            experts, outputs, blocks, block_bytes = self.shapes.pop(f"{key}_blocks")
            del self.shapes[f"{key}_scales"]
            self.shapes[key] = experts, 2 * blocks * block_bytes, outputs

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        if key not in self._packed:
            return super().read(key, rows)
        blocks = super().read(f"{key}_blocks", rows)
        made: Tensor = self._convert(blocks, super().read(f"{key}_scales", rows))
        return made
