"""Between a config.json and a ModelConfig. What the other side cannot say is refused by name."""

import json
import re

from ..config import MIXER_FIELDS, ModelConfig
from .architectures import (
    ARCHITECTURES,
    INERT,
    MULTIMODAL_CLASS,
    MULTIMODAL_TYPE,
    ONLY,
    RENAMED_LLAMA3,
    Architecture,
    Settings,
)

LAYER_TYPES = {"full_attention": "*-", "linear_attention": "M-"}
MTP_DEPTHS = "mtp_num_hidden_layers"
REQUIRED = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "initializer_range": 0.02}


def _refuse(key: str, value: object, allowed: object) -> ValueError:
    return ValueError(f"config.json has {key}={json.dumps(value)}, which is not supported; expected {allowed}")


def _take_object(settings: Settings, key: str) -> Settings:
    value = settings.pop(key, None) or {}
    if not isinstance(value, dict):
        raise _refuse(key, value, "a JSON object")
    return dict(value)


def _check_rest(rest: Settings, prefix: str = "") -> None:
    """Every key that was not taken must be known to change nothing."""
    for key, value in rest.items():
        if key in ONLY and value not in ONLY[key]:
            raise _refuse(prefix + key, value, " or ".join(map(json.dumps, ONLY[key])))
    if unknown := [prefix + key for key in rest if key not in ONLY and not INERT.fullmatch(key)]:
        raise ValueError(
            f"config.json has {', '.join(unknown)}, which megatron-gdp does not implement; "
            "remove a key that does not change what the model computes"
        )


def _check_class(settings: Settings, model_class: str) -> None:
    if (classes := settings.pop("architectures", None)) not in (None, [model_class]):
        raise _refuse("architectures", classes, json.dumps([model_class]))


def text_settings(settings: Settings) -> Settings:
    """The config.json of the text model alone."""
    if settings.get("model_type") != MULTIMODAL_TYPE:
        return settings
    outer = {key: value for key, value in settings.items() if key not in ("model_type", "vision_config")}
    _check_class(outer, MULTIMODAL_CLASS)
    text = {"model_type": "qwen3_5_text"} | _take_object(outer, "text_config")
    for key in ("tie_word_embeddings", "dtype", "torch_dtype", "eos_token_id"):
        if (value := outer.pop(key, None)) is not None:
            text[key] = value
    outer.pop("hidden_size", None)  # trainers copy it here for their own use
    _check_rest(outer)
    return text


def _take_pattern(rest: Settings, architecture: Architecture) -> str:
    count, kinds = rest.pop("num_hidden_layers"), rest.pop("layer_types", None)
    interval = rest.pop("full_attention_interval", 4) if architecture.hybrid else 1
    if type(interval) is not int or interval < 1:
        raise _refuse("full_attention_interval", interval, "a positive integer")
    if kinds is None:
        return "".join("M-" if number % interval else "*-" for number in range(1, count + 1))
    if not isinstance(kinds, list) or len(kinds) != count:
        raise _refuse("layer_types", kinds, f"a list of num_hidden_layers={count} names")
    allowed = list(LAYER_TYPES) if architecture.hybrid else ["full_attention"]
    if refused := [kind for kind in kinds if kind not in allowed]:
        raise _refuse("layer_types", refused[:1], " or ".join(allowed))
    return "".join(LAYER_TYPES[kind] for kind in kinds)


def _take_rope(rest: Settings, architecture: Architecture) -> Settings:
    """transformers 4 wrote rope_theta and rope_scaling, and transformers 5 writes rope_parameters."""
    rope: Settings = {key: rest.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rest}
    rope |= _take_object(rest, "rope_parameters") | _take_object(rest, "rope_scaling")
    percent = rope.pop("partial_rotary_factor", None) or 1.0
    fields = {"rotary_base": rope.pop("rope_theta", 10000.0), "rotary_percent": percent}
    if architecture.hybrid:
        # These share the channels out between an image's axes, on all of which text has the same position.
        rope = {key: value for key, value in rope.items() if key not in ("mrope_section", "mrope_interleaved")}
    elif percent != 1:
        raise _refuse("partial_rotary_factor", percent, f"1 in a {architecture.model_class}")
    kinds = rope.pop("rope_type", None), rope.pop("type", None)
    kind = next((kind for kind in kinds if kind not in (None, "default")), "default")
    if kind == "llama3":
        if missing := [key for key in RENAMED_LLAMA3 if rope.get(key) is None]:
            raise ValueError(f'config.json has rope_type="llama3" without {", ".join(missing)}')
        fields |= {name: rope.pop(key) for key, name in RENAMED_LLAMA3.items()}
    elif kind != "default":
        raise _refuse("rope_type", kind, '"default" or "llama3"')
    _check_rest(rope, "rope_parameters.")
    return fields | {"position_embedding_type": "rope"}


def read_settings(settings: Settings) -> ModelConfig:
    """`settings` are those of a text model."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise _refuse("model_type", model_type, ", ".join(ARCHITECTURES) + f" or {MULTIMODAL_TYPE}")
    architecture = ARCHITECTURES[model_type]
    rest: Settings = COMMON_DEFAULTS | architecture.defaults | settings
    del rest["model_type"]
    _check_class(rest, architecture.model_class)
    for key in REQUIRED:
        if type(rest.get(key)) is not int or rest[key] < 1:
            raise _refuse(key, rest.get(key), "a positive integer")
    heads = rest["num_attention_heads"]
    for key, derived in (("num_key_value_heads", heads), ("head_dim", rest["hidden_size"] // heads)):
        if rest.get(key) is None:
            rest[key] = derived
    if "use_sliding_window" in architecture.defaults:
        rest.pop("sliding_window", None)  # counts only when that is set, which is refused
    stored = rest.pop("dtype", None), rest.pop("torch_dtype", None)
    fields: Settings = {name: rest.pop(key) for key, name in architecture.renamed.items()} | architecture.implied
    fields |= _take_rope(rest, architecture)
    if architecture.hybrid:
        fields["mixer_norm_epsilon"] = fields["layernorm_epsilon"]
    pattern = _take_pattern(rest, architecture)
    _check_rest(rest)
    try:
        return ModelConfig(pattern, **fields, dtype="float16" if "float16" in stored else "bfloat16")
    except ValueError as error:
        keys = {name: f"{key} (our {name})" for key, name in architecture.renamed.items() if key != name}
        message = re.sub(r"^\w+", lambda word: keys.get(word[0], word[0]), str(error))
        raise ValueError(f"config.json describes a model that is not supported: {message}") from error


def names_mtp(settings: Settings) -> bool:
    """Whether a text model's config.json announces the draft head that is read: one depth, sharing the embedding."""
    hybrid = ARCHITECTURES[settings["model_type"]].hybrid
    return hybrid and settings.get(MTP_DEPTHS) == 1 and not settings.get("mtp_use_dedicated_embeddings")


def _describe(config: ModelConfig, model_type: str) -> Settings:
    architecture, pattern = ARCHITECTURES[model_type], config.hybrid_layer_pattern
    settings: Settings = {"architectures": [architecture.model_class], "model_type": model_type, "dtype": config.dtype}
    fields = {key: getattr(config, name) for key, name in architecture.renamed.items()}
    settings |= {key: value for key, value in fields.items() if value is not None}
    rope: Settings = {"rope_type": "default", "rope_theta": config.rotary_base}
    if config.rope_scaling_factor is not None:
        rope |= {"rope_type": "llama3"} | {key: getattr(config, name) for key, name in RENAMED_LLAMA3.items()}
    if architecture.hybrid:
        rope["partial_rotary_factor"] = config.rotary_percent
        kinds = {symbols: kind for kind, symbols in LAYER_TYPES.items()}
        settings["layer_types"] = [kinds[symbols] for symbols in re.findall("..", pattern)]
    # Without the null ids, transformers would assume those of Llama 2.
    return settings | {
        "num_hidden_layers": len(pattern) // 2,
        "rope_parameters": rope,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def write_settings(config: ModelConfig) -> Settings:
    """The config.json that reads back as `config`."""
    pattern = config.hybrid_layer_pattern
    if not re.fullmatch(r"([M*]-)+", pattern) or "*" not in pattern:
        raise ValueError(
            f"no Hugging Face architecture has hybrid_layer_pattern={pattern!r}; "
            "each of their layers is '*-' or 'M-', and at least one attends"
        )
    model_type = "qwen3" if config.qk_layernorm else "llama"
    if "M" in pattern or config.attention_output_gate or config.layernorm_zero_centered_gamma:
        model_type = "qwen3_5_text"
    settings = _describe(config, model_type)
    ours, theirs = vars(config), vars(read_settings(settings))
    # Sizes that no layer uses, and a context limit that was never stated, may differ.
    free = {"max_position_embeddings", *(() if "M" in pattern else MIXER_FIELDS)}
    free |= set(RENAMED_LLAMA3.values()) if config.rope_scaling_factor is None else set()
    if different := [name for name in ours if name not in free and ours[name] != theirs[name]]:
        needs = ", ".join(f"{name}={ours[name]!r} (it has {theirs[name]!r})" for name in different)
        raise ValueError(
            f"no Hugging Face architecture can express this model; the nearest, {model_type}, lacks {needs}"
        )
    if model_type == "llama" and config.hidden_size % settings["num_attention_heads"]:
        raise ValueError(
            f"no Hugging Face architecture can express this model; the nearest, llama, needs num_attention_heads="
            f"{config.num_attention_heads} to divide hidden_size={config.hidden_size}"
        )
    return settings
