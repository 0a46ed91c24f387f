import pytest
import torch

import etx

MEAN, STD = torch.tensor([0.5, 0.4, 0.3]), torch.tensor([0.2, 0.25, 0.3])


@pytest.mark.parametrize("is_reversed", [False, True])
def test_it_normalizes_at_any_width(portable, is_reversed):
    layer = etx.CameraInput(MEAN.tolist(), STD.tolist(), reverse_channels=is_reversed)
    example, pixels = (torch.randint(256, (1, 4, width, 3), dtype=torch.uint8) for width in (6, 9))
    _, program = portable(layer, (example,), dynamic_shapes=({2: torch.export.Dim("width", max=16)},))
    expected = (((pixels.flip(3) if is_reversed else pixels) / 255 - MEAN) / STD).permute(0, 3, 1, 2)
    torch.testing.assert_close(program(pixels), expected)
    torch.testing.assert_close(layer(pixels), expected)


@pytest.mark.parametrize("x", [torch.zeros(1, 8, 8, 3), torch.zeros(1, 3, 8, 8, dtype=torch.uint8)])
def test_what_no_camera_gives_is_refused(portable, x):
    with pytest.raises(etx.EtxError, match=r"takes uint8 of shape \[batch, height, width, 3\], but got"):
        portable(etx.CameraInput(MEAN.tolist()), (x,))


def test_a_std_of_zero_is_refused():
    with pytest.raises(etx.UsageError, match="std"):
        etx.CameraInput(0.5, [1, 0, 1])
