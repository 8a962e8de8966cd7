import dataclasses
import functools
import random

import pytest
import torch

from megatron_gdp import LLM
from megatron_gdp.inference import Drafter, Drafts
from megatron_gdp.models import build_model, preset


def new_model(**changes):
    # Larger weights than training starts from, so that a wrong state shows in the logits.
    return build_model(dataclasses.replace(preset("tiny"), init_method_std=0.1, **changes))


@pytest.fixture(scope="session")
def model():
    return new_model()


@pytest.fixture(scope="session")
def model_with():
    """The model with a given pattern of layers."""
    return functools.cache(lambda pattern: new_model(hybrid_layer_pattern=pattern))


@pytest.fixture
def own_model():
    """A model that the test may change."""
    return new_model()


@pytest.fixture(scope="session")
def prompt():
    return lambda length, seed=0: random.Random(seed).choices(range(1, 256), k=length)


@pytest.fixture(scope="session")
def make_llm(model):
    def make(model=model, **options):
        return LLM(model, **({"max_requests": 8, "max_context": 256} | options))

    return make


@pytest.fixture(scope="session")
def solo(make_llm):
    """A request's result alone, without drafts, graphs or a prefix cache."""
    llm = make_llm(max_requests=1, cuda_graphs=False, prefix_caching=False)
    cached = functools.cache(lambda prompt, params: llm.generate([prompt], params)[0])
    return lambda prompt, params: cached(tuple(prompt), params)


@pytest.fixture(scope="session")
def same():
    def bits(values):
        return torch.as_tensor(values, dtype=torch.float32).view(torch.int32).tolist()

    def check(got, wanted):
        assert got == wanted
        assert [bits(one.logprobs) for one in got] == [bits(one.logprobs) for one in wanted]

    return check


class ScriptedDrafter(Drafter):
    """Reads the drafts of the request with seed s at length n from table[s, n]."""

    def __init__(self, device, count=3, seeds=16, length=256):
        self.table = torch.full((seeds, length + 1, count), -1, device=device)

    def script(self, completion, generated, right, wrong=0):
        """After `generated` tokens of `completion`, propose `right` true drafts and then `wrong` false ones."""
        tokens = completion.token_ids[generated : generated + right + wrong]
        tokens[right:] = [(token + 1) % 256 for token in tokens[right:]]
        row = self.table[completion.seed, len(completion.prompt_token_ids) + generated]
        row.copy_(torch.tensor(tokens + [-1] * (len(row) - len(tokens))))

    def propose(self, history, slots, count):
        return Drafts(self.table[history.seeds[slots], history.lengths[slots]])


@pytest.fixture(scope="session")
def scripted(model):
    return functools.partial(ScriptedDrafter, model.output_weight.device)


@pytest.fixture
def bigram_model(own_model):
    """Makes a model whose logits after token i < 128 are `logits[i]`, a dict, and -30 for every other token."""

    @torch.no_grad()
    def make(logits):
        for name, parameter in own_model.named_parameters():
            if name.endswith(("out_proj.weight", "linear_proj.weight", "linear_fc2.weight")):
                parameter.zero_()
        own_model.embedding.word_embeddings.weight.copy_(torch.eye(256, 128))
        table = torch.full((256, 128), -30.0)
        for token, following in logits.items():
            for successor, logit in following.items():
                table[successor, token] = logit
        own_model.output_weight.copy_(table / 128**0.5)
        return own_model

    return make
