import pytest
import torch

from megatron_gdp.ops.ngram import ngram_drafts


@pytest.mark.parametrize(
    ("text", "shortest", "wanted"),
    [
        (b"abcXYZ.bc123.abc", 1, list(b"XYZ")),  # the longest match beats a later one
        (b"ab123.ab456:ab", 1, list(b"456")),  # the latest of equal ones
        (b"xyxy", 1, list(b"xyx")),  # a continuation that runs out repeats
        (b"aa", 1, list(b"aaa")),
        (b"a123a", 2, [-1] * 3),
        (b"abc", 1, [-1] * 3),
        (b"a", 1, [-1] * 3),
    ],
)
def test_drafts(device, text, shortest, wanted):
    history = torch.full((2, 32), text[-1], dtype=torch.int32, device=device)
    history[1, : len(text)] = torch.tensor(list(text))
    lengths, slots = torch.tensor([32, len(text)], device=device), torch.tensor([-1, 1], device=device).int()
    assert ngram_drafts(history, lengths, slots, 3, shortest, 8).tolist() == [[-1] * 3, wanted]


def test_a_bad_range_is_named(device):
    table = torch.zeros(1, 4, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="shortest=3 and longest=2"):
        ngram_drafts(table, table[:, 0], table[:, 0], 3, 3, 2)
