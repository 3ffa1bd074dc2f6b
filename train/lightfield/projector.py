"""Projection of a volume to its views, and the adjoint, by FFT with cached transfer functions."""

from collections.abc import Sequence
from typing import Self

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from jvs.runtime.arrays import Array, Shape
from jvs.train.lightfield.psf import Psf


class FftProjector:
    """View u is the sum over z of slice z convolved with `kernels[u, z]`. The volume is 0 outside the frame.

    `kernels` is (views, Z, size, size), and `shape` is the frame's (Y, X). Each view is then averaged within squares
    of `view_bin_size` pixels, which must divide `shape`.
    """

    def __init__(
        self, kernels: Array, shape: Shape, device: torch.device | str = "cpu", view_bin_size: int = 1
    ) -> None:
        self._view_bin_size = view_bin_size
        self.shape, radius = shape, kernels.shape[-1] // 2
        # The FFT must hold the kernel, and be padded by its radius to prevent wrap-around.
        self._fft_shape = [next_fast_len(max(length, radius + 1) + radius, real=True) for length in shape]
        y_padding, x_padding = (length - kernels.shape[-1] for length in self._fft_shape)
        self._transfers = []
        for view_kernels in torch.from_numpy(kernels).to(device):
            padded = torch.nn.functional.pad(view_kernels, [0, x_padding, 0, y_padding])
            self._transfers.append(torch.fft.rfft2(padded.roll((-radius, -radius), (1, 2))))

    @classmethod
    def from_psf(cls, psf: Psf, shape: Shape, device: torch.device | str = "cpu") -> Self:
        return cls(psf.kernels, shape, device, psf.view_bin_size)

    def _average_bins(self, views: Tensor) -> Tensor:
        """Replace each pixel by the mean of its bin. This operator is its own adjoint."""
        if (size := self._view_bin_size) == 1:
            return views
        return torch.nn.functional.avg_pool2d(views, size).repeat_interleave(size, -2).repeat_interleave(size, -1)

    def _invert_spectra(self, spectra: Tensor) -> Tensor:
        images: Tensor = torch.fft.irfft2(spectra, self._fft_shape)[..., : self.shape[0], : self.shape[1]]
        return images

    def project(self, volume: Tensor, view_indices: Sequence[int] | None = None) -> Tensor:
        """Map (..., Z, Y, X) to (..., views, Y, X), for `view_indices` or else all views."""
        slice_spectra = torch.fft.rfft2(volume, self._fft_shape).unbind(-3)
        view_spectra = []
        for view_index in range(len(self._transfers)) if view_indices is None else view_indices:
            total = torch.zeros_like(slice_spectra[0])  # Accumulating in place keeps the sum in the CPU cache.
            for spectrum, transfer in zip(slice_spectra, self._transfers[view_index]):
                total.addcmul_(spectrum, transfer)
            view_spectra.append(total)
        return self._average_bins(self._invert_spectra(torch.stack(view_spectra, -3)))

    def back_project(self, views: Tensor) -> Tensor:
        """Map (views, Y, X) to (Z, Y, X). Conjugating the data twice costs less than conjugating the transfers."""
        spectra = torch.fft.rfft2(self._average_bins(views), self._fft_shape).conj_physical_()
        total = torch.zeros_like(self._transfers[0])
        for z, plane in enumerate(total):
            for spectrum, transfer in zip(spectra, self._transfers):
                plane.addcmul_(spectrum, transfer[z])
        return self._invert_spectra(total.conj_physical_())

    def back_project_view(self, images: Tensor, view_index: int) -> Tensor:
        """Map (N, Y, X) to (N, Z, Y, X)."""
        spectra = torch.fft.rfft2(images, self._fft_shape)[:, None]
        return self._invert_spectra(spectra * self._transfers[view_index].conj())

    def compute_enclosed_fractions(self) -> Tensor:
        """Return (views, Y, X): the fraction of a uniform volume's signal that originates within the frame."""
        uniform = torch.ones(len(self._transfers[0]), *self.shape, device=self._transfers[0].device)
        totals = torch.stack([transfer[:, 0, 0].real.sum() for transfer in self._transfers])
        return self.project(uniform) / totals[:, None, None]
