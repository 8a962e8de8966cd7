"""What a run starts from: a preset or a checkpoint, and the tokenizer that goes with it and with the data."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from ..data.dataset import indexed_prefix, stored_tokenizer
from ..data.encoder import open_tokenizer, vocabulary
from ..data.options import require
from ..models import ByteTokenizer, GDPModel, ModelConfig, Tokenizer, build_model, load_checkpoint, preset
from ..models.model import Origin
from .arguments import Arguments


@dataclass(frozen=True)
class Start:
    config: ModelConfig
    tokenizer: Tokenizer | None
    weights: dict[str, Tensor]  # empty for random ones
    origin: Origin | None = None

    def build(self, seed: int, groups: ProcessGroupCollection) -> GDPModel:
        """Call this once: it lets go of the loaded weights, before the optimizer needs their memory."""
        model = build_model(self.config, seed, groups, initialize=not self.weights)
        model.origin = self.origin
        if self.weights:
            for name, weight in model.named_parameters():
                weight.data.copy_(self.weights.pop(name))
        return model


def choose_start(arguments: Arguments, resumed: Path | None) -> Start:
    """Involves no other rank."""
    fields = {field.name for field in dataclasses.fields(ModelConfig)}
    flags = {name: value for name, value in vars(arguments).items() if name in fields and value is not None}
    source = resumed or arguments.pretrained_checkpoint
    if source is not None:
        model, own = load_checkpoint(source)
        # This limit shapes no weight, so fine-tuning may move it.
        free = {name: flags.pop(name) for name in flags.keys() & {"max_position_embeddings"} if resumed is None}
        for name, value in flags.items():
            wanted = getattr(model.model_config, name)
            require(name, value, value == wanted, f"{wanted!r}, as in {source}, or no such flag")
        # The optimizer does not scale the loss, as float16 would need.
        config = dataclasses.replace(model.model_config, dtype="bfloat16", **free)
        tokenizer = _choose_tokenizer(arguments, own, source)
        if tokenizer is not None and tokenizer.vocab_size > config.vocab_size:
            raise ValueError(
                f"the tokenizer of --tokenizer-model or --data has {tokenizer.vocab_size} tokens; "
                f"expected at most {config.vocab_size}, the vocabulary of {source}"
            )
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return Start(config, tokenizer, weights, model.origin)
    assert arguments.preset_name is not None
    config, tokenizer = preset(arguments.preset_name), _choose_tokenizer(arguments, None, None)
    if tokenizer is not None and not isinstance(tokenizer, ByteTokenizer):
        config = dataclasses.replace(config, vocab_size=tokenizer.vocab_size)
    config = dataclasses.replace(config, **flags)
    # The ids of a dataset without a tokenizer are taken for bytes only by a model that has no others.
    if tokenizer is None and (indexed_prefix(arguments.data) is None or config.vocab_size <= ByteTokenizer.vocab_size):
        tokenizer = ByteTokenizer()
    least = 0 if tokenizer is None else tokenizer.vocab_size
    require("vocab_size", config.vocab_size, config.vocab_size >= least, f"at least the tokenizer's {least}")
    return Start(config, tokenizer, {})


def _choose_tokenizer(arguments: Arguments, own: Tokenizer | None, source: object) -> Tokenizer | None:
    """The checkpoint's, else that of the flag, else the dataset's. All that there are must agree."""
    prefix = indexed_prefix(arguments.data)
    candidates = {
        str(source): own,
        f"--tokenizer-model {arguments.tokenizer_model}": arguments.tokenizer_model and open_tokenizer(arguments),
        f"--data {arguments.data}": prefix and stored_tokenizer(prefix),
    }
    found = [(name, tokenizer) for name, tokenizer in candidates.items() if isinstance(tokenizer, Tokenizer)]
    if not found:
        require("eos_token", arguments.eos_token, arguments.eos_token is None, "--tokenizer-model with it")
        return None
    (first, tokenizer), *others = found
    for name, other in others:
        if vocabulary(other) != vocabulary(tokenizer):
            raise ValueError(
                f"{name} has another tokenizer than {first} ({other.vocab_size} and {tokenizer.vocab_size} tokens); "
                "the model and the data need the same one"
            )
    end = getattr(tokenizer, "eos_token", None)
    require("eos_token", arguments.eos_token, arguments.eos_token in (None, end), f"{end!r}, as in {first}, or none")
    return tokenizer
