"""Cut and resize many images of different sizes in a fixed number of tensor operations.

A resize is a matrix on each side of the image. The crops are laid into one padded block, and each
image's two matrices hold its scale, its window and its flips.
"""

from collections.abc import Sequence

import numpy as np
import torch

from wdsload import native


def render_views(images: Sequence[torch.Tensor], views: np.ndarray, mode: str) -> torch.Tensor:
    """uint8 [n,3,H,W] from uint8 [3,h,w] images. The views have one output size and no padding."""
    device, host = images[0].device, native.View(*views.T)
    view = native.View(*torch.from_numpy(views.astype(np.int64)).to(device).T[..., None])
    width, height = int(host.crop_w.max()), int(host.crop_h.max())
    across = _weights(
        view.crop_w, view.resized_w, view.window_x, view.flip_x, int(host.out_w[0]), width, mode
    )
    down = _weights(
        view.crop_h, view.resized_h, view.window_y, view.flip_y, int(host.out_h[0]), height, mode
    )

    flat = torch.cat([*(image.reshape(-1) for image in images), images[0].new_zeros(width)])
    plane = view.image_w * view.image_h
    planes = 3 * (plane.cumsum(0) - plane) + plane * torch.arange(3, device=device)
    rows = view.crop_y + torch.minimum(torch.arange(height, device=device), view.crop_h - 1)
    starts = planes[:, :, None] + (rows * view.image_w + view.crop_x)[:, None]
    # Whatever lies beside or below a crop comes along, and gets no weight.
    crops = flat.unfold(0, width, 1)[starts.flatten(1)]

    # Half floats hold every level exactly, and are what a GPU multiplies fastest.
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    narrow = torch.bmm(crops.to(dtype), across.mT.to(dtype)).clamp_(0, 255)
    resized = down.to(dtype)[:, None] @ narrow.unflatten(1, (3, height))
    return resized.round_().clamp_(0, 255).to(torch.uint8)


def _weights(
    crop: torch.Tensor,
    resized: torch.Tensor,
    window: torch.Tensor,
    flip: torch.Tensor,
    out: int,
    padded: int,
    mode: str,
) -> torch.Tensor:
    """[n, out, padded]: Pillow's antialiased filter along one axis. The tensors are [n, 1]."""
    places, taps = torch.arange(out, device=crop.device), torch.arange(padded, device=crop.device)
    scale = crop / resized
    centres = (
        window + torch.where(flip & native.FLIPPED > 0, out - 1 - places, places) + 0.5
    ) * scale
    x = ((taps + 0.5 - centres[..., None]) / scale.clamp(min=1)[..., None]).abs_()
    if mode == "bilinear":
        weights = (1 - x).clamp_(min=0)
    else:
        far = (-0.5 * (x - 1) * (x - 2) ** 2) * (x < 2)
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
    weights *= (taps < crop)[:, None]
    return weights / weights.sum(2, keepdim=True)
