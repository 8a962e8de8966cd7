import pytest
import torch

from megatron_gdp.ops.fingerprint import Fingerprint


def test_any_change_or_move_shows_and_the_address_does_not(device):
    buffer, fingerprint = torch.randn(70_001, device=device).bfloat16(), Fingerprint()
    first, second = tensors = buffer.split([35_001, 35_000])
    original = buffer.clone()
    seen = [int(fingerprint(tensors))]
    assert int(fingerprint([tensor.clone() for tensor in tensors])) == seen[0]
    for change in (
        lambda: first.view(torch.int16)[-1].bitwise_xor_(1),
        lambda: second.view(torch.int16)[0].bitwise_xor_(1),
        lambda: first[1:4:2].neg_(),
        lambda: first[:4].copy_(first[:4].roll(2)),
        lambda: first[:35_000].copy_(second) + second.copy_(original[:35_000]),
    ):
        change()
        seen.append(int(fingerprint(tensors)))
        buffer.copy_(original)
    assert len(set(seen)) == len(seen) and int(fingerprint(tensors)) == seen[0]


def test_a_strided_tensor_is_refused(device):
    with pytest.raises(ValueError, match=r"strides \(2,\); expected contiguous"):
        Fingerprint()([torch.zeros(8, device=device)[::2]])
