"""What a run starts from: a preset or a checkpoint, and the tokenizer that goes with it and with the data."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from ..data.dataset import indexed_prefix, stored_tokenizer
from ..data.encoder import open_tokenizer, vocabulary
from ..data.options import require
from ..models import ByteTokenizer, GDPModel, ModelConfig, Tokenizer, build_model, load_checkpoint, preset
from ..models.config import HEAD_FIELDS
from ..models.model import Origin
from .arguments import Arguments


@dataclass(frozen=True)
class Start:
    config: ModelConfig
    tokenizer: Tokenizer | None
    weights: dict[str, Tensor]  # those that it lacks are random
    origin: Origin | None = None
    new_heads: bool = False

    def build(self, seed: int, groups: ProcessGroupCollection | None) -> GDPModel:
        """Call this once: it lets go of the loaded weights, before the optimizer needs their memory."""
        model = build_model(self.config, seed, groups, initialize=self.new_heads or not self.weights)
        model.origin = self.origin
        for name in list(self.weights):
            model.get_parameter(name).data.copy_(self.weights.pop(name))
        return model


def choose_start(arguments: Arguments, resumed: Path | None) -> Start:
    """Involves no other rank."""
    fields = {field.name for field in dataclasses.fields(ModelConfig)}
    flags = {name: value for name, value in vars(arguments).items() if name in fields and value is not None}
    source = resumed or arguments.pretrained_checkpoint
    if source is not None:
        model, own = load_checkpoint(source)
        stored = model.model_config
        config = stored if resumed else _extend(stored, flags, arguments)
        _check_head_flags(config, arguments)
        for name, value in flags.items():
            wanted = getattr(config, name)
            same = value == wanted or (name == "hybrid_layer_pattern" and value == config.unified_pattern)
            require(name, value, same, f"{wanted!r}, as in {source}, or no such flag")
        tokenizer = _choose_tokenizer(arguments, own, source)
        if tokenizer is not None and tokenizer.vocab_size > config.vocab_size:
            raise ValueError(
                f"the tokenizer of --tokenizer-model or --data has {tokenizer.vocab_size} tokens; "
                f"expected at most {config.vocab_size}, the vocabulary of {source}"
            )
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return Start(config, tokenizer, weights, model.origin, config.drafters != stored.drafters)
    assert arguments.preset_name is not None
    config, tokenizer = preset(arguments.preset_name), _choose_tokenizer(arguments, None, None)
    if tokenizer is not None and not isinstance(tokenizer, ByteTokenizer):
        config = dataclasses.replace(config, vocab_size=tokenizer.vocab_size)
    _check_head_flags(config.with_drafter("mtp") if _asks_for_mtp(arguments) else config, arguments)
    config = dataclasses.replace(config, **flags)
    # The ids of a dataset without a tokenizer are taken for bytes only by a model that has no others.
    if tokenizer is None and (indexed_prefix(arguments.data) is None or config.vocab_size <= ByteTokenizer.vocab_size):
        tokenizer = ByteTokenizer()
    least = 0 if tokenizer is None else tokenizer.vocab_size
    require("vocab_size", config.vocab_size, config.vocab_size >= least, f"at least the tokenizer's {least}")
    return Start(config, tokenizer, {})


def _asks_for_mtp(arguments: Arguments) -> bool:
    return arguments.mtp_num_layers is not None or "/" in (arguments.hybrid_layer_pattern or "")


def _extend(stored: ModelConfig, flags: dict[str, Any], arguments: Arguments) -> ModelConfig:
    """A pretrained model with the heads that the run adds to it."""
    asked = arguments.drafters or (("mtp",) if _asks_for_mtp(arguments) else ())
    new = [name for name in asked if name not in stored.drafters]
    # The context limit shapes no weight, so a run may move it.
    free = {"max_position_embeddings", *(field for name in new for field in HEAD_FIELDS[name])}
    # The optimizer does not scale the loss, as a float16 model would need. A frozen one keeps its bytes.
    config = stored if arguments.drafters else dataclasses.replace(stored, dtype="bfloat16")
    for name in new:
        config = config.with_drafter(name)
    return dataclasses.replace(config, **{name: flags[name] for name in free & flags.keys()})


def _check_head_flags(config: ModelConfig, arguments: Arguments) -> None:
    """Nothing is said about a head that the model will not have."""
    for head, fields in HEAD_FIELDS.items():
        for name in () if head in config.drafters else fields:
            require(name, getattr(arguments, name), getattr(arguments, name) is None, f"--drafters {head} with it")
    factor = arguments.mtp_loss_scaling_factor
    require("mtp_loss_scaling_factor", factor, factor is None or "mtp" in config.drafters, "--mtp-num-layers with it")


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
