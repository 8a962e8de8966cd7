"""How many slots, pages and snapshots to allocate."""

import warnings

import torch

from ..layers import Attention, Linear
from ..models import GDPModel
from ..ops.attention.layout import PAGE_TOKENS, SPLIT_PAGES
from ..ops.sequences import Field, Setting
from .context import Pools, cache_templates
from .pages import pages_for
from .peers import least
from .speculation import Speculation

CPU_MEMORY = 4 * 2**30  # what counts as free without a GPU
CACHED_PROMPTS = 64  # the prefix cache has no use for more room than this many of the longest prompts take
CACHED_PAGES = 2**17  # nor for more than this, since the host keeps a node for each
SLOT_SHARE, SNAPSHOT_SHARE = 0.6, 1 / 3  # each the most of what is left, where another pool needs room too


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_MEMORY
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _step_bytes(model: GDPModel, max_pages: int, max_step: int, max_rows: int) -> tuple[int, int]:
    """Generous estimates of what a step allocates, in its warm-up and again in a graph: for its rows, and a slot."""
    widest = max(len(module.weight) for module in model.modules() if isinstance(module, Linear))
    if (config := model.model_config).enable_mhc_connections:
        widest += config.mhc_num_residual_streams * config.hidden_size // 2
    shapes = [module.shape for module in model.modules() if isinstance(module, Attention)]
    splits = -(-max_pages // SPLIT_PAGES)
    partial_sums = max((shape.heads * (shape.head_tile + 2) * 4 for shape in shapes), default=0) * splits
    logits = config.padded_vocab_size * 12
    return 2 * max_rows * widest * 12, 2 * max_step * (2 * partial_sums + logits)


def size_pools(
    model: GDPModel,
    *,
    max_requests: int,
    max_context: int,
    max_step: int,
    max_rows: int,
    caching: bool,
    memory_fraction: float,
    kv_cache_tokens: int | None,
    state_snapshots: int | None,
    speculation: Speculation,
) -> Pools:
    """Share out `memory_fraction` of the free memory, or what one request of `max_context` needs if that is more."""
    device, max_pages = model.output_weight.device, pages_for(max_context)
    templates = cache_templates(model, max_step, speculation.layers)
    state, page = (sum(cache.nbytes for cache in kind.values()) for kind in templates)
    slot = state + 4 * (
        max_context + max_pages + 2 * len(Field) + len(Setting) + 3 * (max_step - 1) * bool(speculation.learned)
    )
    slots, free = max_requests, least(model, free_memory(device))
    usable = free
    if device.type == "cuda":
        activations, scratch = _step_bytes(model, max_pages, max_step, max_rows)
        copies = max_step - 1 if speculation.trees else min(max_step - 1, 1)  # each path carries one layer's state
        scratch += 2 * copies * max((cache.nbytes for cache in templates[0].values()), default=0)
        slots = min(slots, free // 4 // scratch)
        usable -= min(activations + slots * scratch, free // 2)

    one_request = max_pages * page if kv_cache_tokens is None else 0
    left = min(max(int(memory_fraction * free), slot + one_request), usable) - one_request
    slots = max(1, min(slots, int(left * (SLOT_SHARE if page or caching else 1)) // slot))
    left -= slots * slot
    if not (caching and state):
        snapshots = 0
    elif state_snapshots is None:
        snapshots = min(max(CACHED_PROMPTS, slots), max(0, int(left * (SNAPSHOT_SHARE if page else 1)) // state))
        left -= snapshots * state
    else:
        snapshots = state_snapshots
    pages = slots * max_pages + caching * min(CACHED_PROMPTS * max_pages, CACHED_PAGES)
    if page:
        pages = (
            max(1, min(pages, (left + one_request) // page)) if kv_cache_tokens is None else pages_for(kv_cache_tokens)
        )

    if device.type == "cuda":
        if (total := slots * slot + snapshots * state + pages * page) > free:
            raise ValueError(
                f"max_requests={slots}, kv_cache_tokens={pages * PAGE_TOKENS} and state_snapshots={snapshots} need "
                f"{total / 2**30:.2f} GiB; expected at most the {free / 2**30:.2f} GiB that are free on {device}"
            )
        if slots < max_requests:
            warnings.warn(
                f"only {slots} of max_requests={max_requests} will run at once: more do not fit in "
                f"memory_fraction={memory_fraction} of the {free / 2**30:.2f} GiB that are free on {device}",
                stacklevel=3,
            )
    return Pools(slots, pages, snapshots)
