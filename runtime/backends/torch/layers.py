"""ONNX operators on (N, C, ...) tensors in PyTorch. Keyword arguments are the attributes and defaults of opset 18."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jvs.runtime.errors import UnavailableError

Sizes = Sequence[int]
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _get_layer(name: str, image: Tensor) -> Any:
    """Return the variant for the spatial rank of `image`, such as `conv3d`."""
    return getattr(functional, f"{name}{image.ndim - 2}d")


def _split_pads(pads: Sizes) -> tuple[Sizes, Sizes]:
    """ONNX lists the padding at the start of every axis, and then at the ends."""
    return pads[: len(pads) // 2], pads[len(pads) // 2 :]


def _is_symmetric(pads: Sizes) -> bool:
    starts, ends = _split_pads(pads)
    return starts == ends


def _to_torch_pad_order(starts: Sizes, ends: Sizes) -> list[int]:
    return [width for pair in zip(starts[::-1], ends[::-1]) for width in pair]


def _get_padding(pads: Sizes, auto_pad: str) -> Sizes | int:
    """Return the `padding` argument of a PyTorch layer, which pads both ends of an axis equally."""
    if not _is_symmetric(pads) or auto_pad not in ("NOTSET", "VALID"):
        raise UnavailableError(f"the torch backend needs symmetric padding, not pads={pads}, auto_pad={auto_pad}")
    return _split_pads(pads)[0] or 0


def run_conv(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | int = 1,
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes | int = 1,
) -> Any:
    if not _is_symmetric(pads):
        starts, ends = _split_pads(pads)
        image, pads = functional.pad(image, _to_torch_pad_order(starts, ends)), ()
    return _get_layer("conv", image)(image, weight, bias, strides, _get_padding(pads, auto_pad), dilations, group)


def run_conv_transpose(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | int = 1,
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes | int = 0,
    pads: Sizes = (),
    strides: Sizes | int = 1,
) -> Any:
    layer = _get_layer("conv_transpose", image)
    return layer(image, weight, bias, strides, _get_padding(pads, auto_pad), output_padding, group, dilations)


def run_average_pool(
    image: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Sizes = (),
    strides: Sizes | int = 1,
) -> Any:
    layer, padding = _get_layer("avg_pool", image), _get_padding(pads, auto_pad)
    return layer(image, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))


def run_max_pool(
    image: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | int = 1,
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes | int = 1,
) -> Any:
    """The optional `Indices` output is not computed."""
    padding = _get_padding(pads, auto_pad)
    return _get_layer("max_pool", image)(image, kernel_shape, strides, padding, dilations, ceil_mode=bool(ceil_mode))


def run_pad(image: Tensor, pads: Tensor, value: Tensor | None = None, *, mode: str = "constant") -> Tensor:
    """`pads` must cover every axis."""
    torch_pads = _to_torch_pad_order(*_split_pads(pads.tolist()))
    if mode == "constant":
        return functional.pad(image, torch_pads, value=0 if value is None else value.item())
    return functional.pad(image, torch_pads[: 2 * (image.ndim - 2)], _PAD_MODES[mode])


def run_resize(
    image: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    **_: object,
) -> Any:
    """Supports the forms that `interpolate` exports. The parity check rejects any other."""
    target: dict[str, Any]
    if sizes is not None:
        target = {"size": sizes.tolist()[2:]}
    else:
        assert scales is not None
        target = {"scale_factor": scales.tolist()[2:]}
    if mode == "nearest":
        is_asymmetric = coordinate_transformation_mode == "asymmetric"
        return functional.interpolate(image, mode="nearest" if is_asymmetric else "nearest-exact", **target)
    torch_mode = "bicubic" if mode == "cubic" else _LINEAR_MODES[image.ndim - 2]
    align_corners = coordinate_transformation_mode == "align_corners"
    return functional.interpolate(image, mode=torch_mode, align_corners=align_corners, **target)


def run_layer_norm(
    values: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """The optional `Mean` and `InvStdDev` outputs are not computed."""
    return functional.layer_norm(values, values.shape[axis:], scale, bias, epsilon)


def run_batch_norm(
    image: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, **_: object
) -> Tensor:
    """Inference mode only."""
    return functional.batch_norm(image, mean, variance, scale, bias, eps=epsilon)


def run_gemm(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * torch.matmul(left.T if transA else left, right.T if transB else right)
    return product if bias is None else product + beta * bias
