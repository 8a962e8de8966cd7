"""What each head should draft after a prefix, worked out from that prefix alone, with none of the engine's tables."""

import torch

from megatron_gdp.inference.drafters.recurrent import MAX_TREE_DEPTH
from megatron_gdp.layers import PassContext
from megatron_gdp.ops import AttentionCache, Batch, linear, sample
from megatron_gdp.ops.logprobs import rank_logits
from megatron_gdp.ops.sampling import Draw, reference


class WholeSequenceDrafts:
    """Calling it with a length gives the tokens and parents after that much of the completion's sequence.

    A third list shows an error too small to change a token: a logit of each draft of a chain, or a tree's scores.
    """

    @torch.no_grad()
    def __init__(self, model, name, count, topk, completion, params):
        self.model, self.head, self.count, self.params, self.done = (
            model,
            model.draft_head(name),
            count,
            params,
            completion,
        )
        self.topk, self.device = topk, model.output_weight.device
        self.tokens = self.tensor(completion.prompt_token_ids + completion.token_ids)
        self.features = model.features(self.tokens, self.whole(len(self.tokens)), name)
        self.method = self.block if name == "dspark" else self.tree if topk > 1 else self.chain

    @torch.no_grad()
    def __call__(self, length):
        return self.method(length)

    def tensor(self, values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def whole(self, rows):
        return PassContext(Batch.uniform(1, rows, self.device))

    def draw(self, position):
        p, done = self.params, self.done
        values = p.temperature, p.top_k, p.top_p, p.min_p, done.seed, done.sample_index, position
        dtypes = torch.float32, torch.int32, torch.float32, torch.float32, torch.int64, torch.int32, torch.int32
        return Draw(*(self.tensor([value], dtype) for value, dtype in zip(values, dtypes, strict=True)))

    def pick(self, logits, position):
        return int(sample(logits, **self.draw(position)._asdict())[0])

    def after(self, length, path, states):
        """The logits after a path of drafts, each fed the state before it, and those states with one more."""
        tokens = torch.cat([self.tokens[1:length], self.tensor(path)])
        inputs = torch.cat([self.head.read(self.features)[: length - 1], *states])
        state = self.head(self.model.embed(tokens), inputs, self.whole(len(tokens)))[-1:]
        return linear(self.head.readout(state), self.model.output_weight), [*states, state]

    def chain(self, length):
        path, states, trace = [], [], []
        for depth in range(self.count):
            logits, states = self.after(length, path, states)
            path.append(self.pick(logits, length + depth))
            trace.append(float(logits[0, 0]))
        return path, list(range(-1, self.count - 1)), trace

    def tree(self, length):
        nodes, expanding = [], [(torch.zeros((), device=self.device), [], [])]
        for depth in range(min(self.count, MAX_TREE_DEPTH)):
            level = []
            for score, path, states in expanding:
                logits, more = self.after(length, path, states)
                scores = reference.perturb(logits, self.draw(length + depth))
                _, tokens, logprobs = rank_logits(scores, self.tensor([0]), self.topk)
                level += [
                    (score + x, [*path, int(token)], more) for token, x in zip(tokens[0], logprobs[0], strict=True)
                ]
            nodes += level
            expanding = sorted(level, key=lambda node: -node[0])[: self.topk]
        scores, best, _ = zip(*sorted(nodes, key=lambda node: -node[0])[: self.count], strict=True)
        parents = [best.index(path[:-1]) if path[:-1] else -1 for path in best]
        return [path[-1] for path in best], parents, list(map(float, scores))

    def block(self, length):
        size, dtype = self.head.block_size, self.model.output_weight.dtype
        caches = {
            m.layer_number: AttentionCache.allocate(m.shape, 4, dtype, self.device) for m in self.head.attentions()
        }

        def context(position, rows, has_prefill):
            segments = self.tensor([[0, rows, 0, position, position, rows]], torch.int32)
            return PassContext(Batch(segments, size, has_prefill, self.tensor([[0, 1, 2, 3]], torch.int32)), caches)

        self.head.write(self.features.auxiliary[: length - 1], context(0, length - 1, True))
        path, trace = [int(self.tokens[length - 1])], []
        hidden = self.head.block(self.model.embed(self.tensor(path)), context(length - 1, size, False))
        for depth, base in enumerate(linear(hidden, self.model.output_weight)[: self.count]):
            logits = self.head.markov(base[None], self.tensor(path[-1:]))
            path.append(self.pick(logits, length + depth))
            trace.append(float(logits[0, 0]))
        return path[1:], list(range(-1, self.count - 1)), trace
