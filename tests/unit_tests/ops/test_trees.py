import dataclasses
import math
import random

import pytest
import torch

from megatron_gdp.ops import AttentionShape, Batch, MixerCache, MixerOptions, MixerShape, attention_core, mixer_core
from megatron_gdp.ops.arena import Arena, Rings
from megatron_gdp.ops.attention import PAGE_TOKENS, AttentionCache, rotary_steps, write_pages
from megatron_gdp.ops.gdp.layout import Memory
from megatron_gdp.ops.paths import trace_paths
from megatron_gdp.ops.sequences import (
    Field,
    Result,
    Setting,
    commit_step,
    commit_tree,
    lay_out_step,
    lay_out_tree,
    penalize_step,
)

VOCAB, POISON = 40, 39  # the last token's projection is NaN, and only wrong drafts use it
SHAPES = [
    [-1, 0, 1, 2, 3, 4, 5],
    [-1, -1, -1, -1, -1, -1, -1],
    [-1, -1, 1, 2, 3, 4, 5],
    [-1, -1, 0, 0, 1, 1, 5],
    [-1, 0, 1, 2, 2, 2, 2],
    [-1, -1, 0, 1, 2, 3, 5],
]
ATTENTION = AttentionShape(4, 2, 16, gated=True)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def poisoned_arena(templates, rows, device):
    arena = Arena(templates, rows, device)
    arena.words.fill_(-1)
    return arena


class Mixer:
    def __init__(self, m, slots, capacity, device, conv=True):
        self.shape, self.options = MixerShape(2, 1, 32, 32, m), MixerOptions(negative_eigenvalues=m % 2 == 0)
        self.weights = [
            (torch.rand(self.shape.conv_width, 1, 4, device=device) - 0.5).bfloat16() if conv else None,
            *(torch.randn(2, 2, device=device) - 2),
            torch.ones(self.shape.inner_width, device=device).bfloat16(),
        ]
        template = MixerCache.allocate(self.shape, 1, 8, torch.bfloat16, torch.device("meta"))
        arena = poisoned_arena(template.tensors(), slots, device)
        self.cache = dataclasses.replace(template, memory=Memory(*arena.tensors[:-1]), history=arena.tensors[-1])
        self.rings, self.pages = Rings(arena, self.cache.rings()), None

    def __call__(self, x, batch, cache=None):
        return mixer_core(x, *self.weights, self.shape, self.options, batch, cache)


class Attention:
    def __init__(self, slots, capacity, device):
        self.shape, self.rotary = ATTENTION, rotary_steps(torch.tensor([1.0, 0.3, 0.01])).to(device)
        self.pages = torch.randperm(slots * -(-capacity // PAGE_TOKENS)).view(slots, -1).int().to(device)
        template = AttentionCache.allocate(self.shape, 1, torch.bfloat16, torch.device("meta"))
        arena = poisoned_arena(template.tensors(), self.pages.numel(), device)
        self.cache, self.rings = AttentionCache(*arena.tensors), Rings(arena, arena.tensors)

    def __call__(self, x, batch, cache=None):
        return attention_core(x, self.shape, batch, cache, rotary=self.rotary)


class Sequences:
    """The tables of sequences that all begin like `text`."""

    def __init__(self, text, lengths, device, limit=None):
        self.device, self.lengths = device, list(lengths)
        self.history = ints([text[:length] + [0] * (len(text) - length) for length in lengths], device)
        self.fields = torch.zeros(len(lengths), len(Field), dtype=torch.int64, device=device)
        self.fields[:, Field.LENGTH], self.fields[:, Field.LIMIT] = ints(lengths, device), limit or len(text)
        self.settings = torch.ones(len(lengths), len(Setting), device=device)

    def lay_out(self, rows, drafts=None, parents=None, lay_out=lay_out_tree):
        plan = ints([(slot, sum(rows[:slot]), count) for slot, count in enumerate(rows)], self.device)
        tables = self.history, self.fields, self.settings, plan, sum(rows), VOCAB
        if drafts is None:
            return lay_out_step(*tables)
        return lay_out(*tables, ints(drafts, self.device), ints(parents, self.device))

    def decoding(self):
        self.fields[:, Field.POSITION] = self.fields[:, Field.SETTLED] = self.fields[:, Field.LENGTH] - 1
        return self


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def decode_trees(layer, lengths, widths, device):
    """Prefill, then steps of `widths` rows a sequence. One path of each tree is right, and many others hold NaN."""
    rng = random.Random(len(lengths))
    text = [rng.randrange(POISON) for _ in range(max(lengths) + sum(widths) + 2)]
    table = torch.randn(VOCAB, layer.shape.projection_width, device=device).bfloat16()
    table[POISON] = math.nan
    want, truth = layer(table[text], Batch.uniform(1, len(text), device)), torch.tensor(text, device=device)
    live, moved = Sequences(text, lengths, device), 0
    for step, width in enumerate([1, *widths]):
        drafts, parents, paths = [], [], []
        for slot, length in enumerate(live.lengths):
            tangle = [rng.randrange(-1, node) for node in range(7)]
            parents.append([*SHAPES, tangle][(slot + step) % (len(SHAPES) + 1)][: width - 1])
            paths.append(path_to(rng.choice([width - 2, rng.randrange(-1, width - 1)]), parents[-1]))
            right = [text[length - 1 + len(path_to(node, parents[-1]))] for node in range(width - 1)]
            wrong = [rng.choice([POISON, (token + 1) % POISON]) for token in right]
            drafts.append([(right if node in paths[-1] else wrong)[node] for node in range(width - 1)])
        rows = [width] * len(lengths) if step else lengths
        layout = live.lay_out(rows, drafts, parents) if width > 1 else live.lay_out(rows)
        out = layer(
            table[layout.tokens], Batch(layout.segments, width, not step, layer.pages, layout.paths), layer.cache
        )
        picks = live.history, live.fields, layout, truth[layout.positions], layout.top_p
        if width > 1:
            results, heads, moves = commit_tree(*picks)
            layer.rings.keep_paths(moves, layer.pages)
        else:
            results, heads = commit_step(*picks), torch.arange(len(lengths), device=device)[:, None]
        assert results[:, Result.EMITTED].tolist() == [len(path) + 1 for path in paths]
        for slot, (length, path) in enumerate(zip(live.lengths, paths, strict=True)):
            got = out[layout.head_rows[heads[slot, : len(path) + 1]]]
            assert torch.equal(got, want[length - 1 : length + len(path)]), (step, length, parents[slot], path)
            live.lengths[slot] += len(path) + 1
            assert live.history[slot, : live.lengths[slot]].tolist() == text[: live.lengths[slot]]
            moved += path != list(range(len(path)))
    assert moved


@pytest.mark.parametrize("m", [1, 2, 3, 4])
def test_trees_at_every_offset_in_a_chunk_give_the_training_bits(device, m):
    lengths = [1 + offset for offset in range(32 // m) for _ in range(len(SHAPES) + 1)]
    decode_trees(Mixer(m, len(lengths), 0, device, conv=m != 4), lengths, [8, 8, 1, 8, 4, 2, 8], device)


def test_trees_at_every_offset_in_a_page_give_the_training_bits(device):
    edges = [length for length in range(55, 65) for _ in range(len(SHAPES) + 1)]
    lengths = [*range(1, 55), *edges, *range(503, 513)]
    decode_trees(Attention(len(lengths), 560, device), lengths, [8, 8, 1, 4, 8], device)


def test_the_mixers_kernels_verify_trees(kernel_device):
    decode_trees(Mixer(3, 1, 0, kernel_device), [8], [4, 4, 1], kernel_device)


def test_attentions_kernels_verify_trees(kernel_device):
    decode_trees(Attention(1, 90, kernel_device), [61], [4, 4, 1], kernel_device)


@pytest.mark.parametrize("kind", ["mixer", "attention"])
@pytest.mark.parametrize("parents", SHAPES[2:5])
def test_every_node_sees_only_its_ancestors_and_a_tree_can_grow(device, kind, parents):
    """As a drafter does: several confirmed tokens, and passes over ever more nodes with no commit between them."""
    layer = Mixer(3, 1, 0, device) if kind == "mixer" else Attention(1, 80, device)
    x = torch.randn(68, layer.shape.projection_width, device=device).bfloat16()
    layer(x[:60], Batch(ints([[0, 60, 0, 0, 0, 60]], device), 8, True, layer.pages), layer.cache)
    for count in (2, 6):
        segments = ints([[0, 2 + count, 0, 60, 60, 2]], device)
        batch = Batch(segments, 8, False, layer.pages, trace_paths(segments, ints([parents], device)))
        out = layer(x[60 : 62 + count], batch, layer.cache)
        for node in range(count):
            rows = [0, 1, *(2 + draft for draft in path_to(node, parents))]
            sequence = torch.cat([x[:60], x[60:][rows]])
            assert torch.equal(out[rows], layer(sequence, Batch.uniform(1, len(sequence), device))[60:])


@pytest.mark.parametrize(
    ("drafts", "parents", "limit", "tokens", "depths"),
    [
        ([1, 2, 3, 4], [-1, -1, 1, 0], 20, [1, 2, 3, 4], [1, 1, 2, 2]),
        ([VOCAB, 2, 3, 4], [-1, -1, 0, 1], 20, [2, 4], [1, 2]),
        ([1, -1, 3, 4], [-1, 0, 1, 2], 20, [1], [1]),
        ([1, 2, 3, 4], [0, -2, -1, 2**31 - 1], 20, [3], [1]),
        ([1, 2, 3, 4], [-1, 2, 1, 0], 20, [1, 4], [1, 2]),
        ([-1, 2, 3, 4], [-1, -1, -1, 2], 8, [2, 3], [1, 1]),
        ([1, 2, 3, 4], [-1, -1, 1, 0], 6, [], []),
    ],
)
def test_bad_drafts_go_with_their_descendants_and_the_rest_fit_the_limit(
    kernel_device, drafts, parents, limit, tokens, depths
):
    layout = Sequences([9] * 20, [5], kernel_device, limit).decoding().lay_out([5], [drafts], [parents])
    count = 1 + len(tokens)
    assert layout.segments.tolist() == [[0, count, 0, 4, 4, 1], [count, 5 - count, -1, 0, 0, 5 - count]]
    assert layout.tokens[:count].tolist() == [9, *tokens]
    assert layout.positions[:count].tolist() == [5 + depth for depth in [0, *depths]]


def test_the_longest_right_path_wins_among_duplicate_siblings(kernel_device):
    live = Sequences([9] * 20, [5], kernel_device).decoding()
    layout = live.lay_out([7], [[1, 1, 2, 3, 4, 2]], [[-1, -1, 1, 0, 3, 1]])
    picked = torch.tensor([1, 2, 2, 7, 4, 5, 8], device=kernel_device)
    results, heads, _ = commit_tree(live.history, live.fields, layout, picked, -picked.float())
    assert heads.tolist() == [[0, 2, 3, 0, 0, 0, 0]]
    assert results[0, : Result.TOKENS + 4].tolist() == [3, 6, 1, 2, 7, 0]
    assert results[0, Result.TOKENS + 7 :].view(torch.float32)[:4].tolist() == [-1, -2, -7, 0]


def test_penalties_count_a_nodes_own_ancestors(kernel_device):
    drafts, parents = [3, 4, 3, 5, 4, 3, 6], SHAPES[3]
    logits = torch.randn(8, VOCAB, device=kernel_device).bfloat16()

    def penalized(text, lengths, logits, *tree):
        live = Sequences(text + [0] * 9, lengths, kernel_device).decoding()
        layout = live.lay_out([len(logits)], *tree)
        return penalize_step(logits, live.history, live.fields, live.settings, layout, VOCAB)

    got = penalized([1, 3], [2], logits, [drafts], [parents])
    for row in range(8):
        text = [1, 3, *(drafts[node] for node in path_to(row - 1, parents))]
        assert torch.equal(got[row], penalized(text, [len(text)], logits[row : row + 1])[0])


@pytest.mark.parametrize("position", [0, 60])
def test_a_bidirectional_block_sees_all_of_itself_after_written_pages(kernel_device, position):
    """Without RoPE a query can move: each row must equal the last row of a causal sequence that has its query."""
    layer, end = Attention(1, 70, kernel_device), position + 7
    x = torch.randn(end, ATTENTION.projection_width, device=kernel_device).bfloat16()
    context = Batch(ints([[0, position, 0, 0, 0, position]], kernel_device), 7, True, layer.pages)
    write_pages(x[:position], ATTENTION, context, layer.cache)
    segments = ints([[0, 7, 0, position, position, 1]], kernel_device)
    out = attention_core(x[position:], ATTENTION, Batch(segments, 7, False, layer.pages, None, True), layer.cache)
    last = Batch(ints([[0, 1, 0, end - 1, end - 1, 1]], kernel_device), 1, False, layer.pages)
    for row in (0, 3, 6):
        moved = x[position + row].view(2, -1, 16).clone()
        moved[:, -2:] = x[-1].view(2, -1, 16)[:, -2:]
        assert torch.equal(out[row], attention_core(moved.view(1, -1), ATTENTION, last, layer.cache)[0])


def test_writing_pages_leaves_what_attending_would(device):
    layers = Attention(2, 64, device), Attention(2, 64, device)
    x = torch.randn(23, ATTENTION.projection_width, device=device).bfloat16()
    batch = Batch(ints([[0, 20, 1, 0, 0, 20], [20, 3, 0, 0, 0, 3]], device), 4, True, layers[0].pages)
    layers[0](x, batch, layers[0].cache)
    write_pages(x, ATTENTION, batch, layers[1].cache, rotary=layers[1].rotary)
    assert torch.equal(layers[0].rings.words, layers[1].rings.words)


def test_what_cannot_be_a_tree_or_a_block_is_refused(device):
    mixer, attention, live = Mixer(3, 1, 0, device), Attention(1, 64, device), Sequences([1] * 9, [1], device)
    tree, chain = (live.lay_out([2], [[1]], [[-1]], lay_out) for lay_out in (lay_out_tree, lay_out_step))
    batch = Batch(tree.segments, 2, False, attention.pages)
    for layer, changes, cache, message in [
        (mixer, {"paths": tree.paths}, None, "batch.paths was given without a cache"),
        (attention, {"paths": tree.paths[:1]}, attention.cache, "batch.paths has shape"),
        (mixer, {"bidirectional": True}, mixer.cache, "a recurrence is causal"),
        (attention, {"bidirectional": True}, None, "batch.bidirectional"),
        (attention, {"bidirectional": True, "has_prefill": True}, attention.cache, "batch.bidirectional"),
    ]:
        x = torch.zeros(2, layer.shape.projection_width, device=device).bfloat16()
        with pytest.raises(ValueError, match=message):
            layer(x, dataclasses.replace(batch, **changes), cache)
    for commit, layout, message in [(commit_step, tree, "with commit_tree"), (commit_tree, chain, "with commit_step")]:
        with pytest.raises(ValueError, match=message):
            commit(live.history, live.fields, layout, layout.seeds, layout.top_p)
    with pytest.raises(ValueError, match="parents has 8 columns"):
        trace_paths(tree.segments, ints([[-1] * 8] * 2, device))
    with pytest.raises(ValueError, match=r"tensors\[0\] has a storage of its own"):
        Rings(Arena([torch.empty(1, 4)], 1, device), mixer.cache.rings())
