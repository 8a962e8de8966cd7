"""What megatron.training.pretrain needs in order to run from Megatron's wheel, and without a GPU."""

import contextlib
import functools
import importlib.util
from argparse import Namespace
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.optimizer import DistributedOptimizer, distrib_optimizer
from megatron.core.tensor_parallel import random
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.training import initialize, training

from .cpu import _on_cpu, cpu_as_cuda


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class _Stream:
    """A stream or an event, on a device whose work is always done."""

    __init__ = wait_stream = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


def _get_rng_state(*args: object, **kwargs: object) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *args: object, **kwargs: object) -> None:
    torch.set_rng_state(state)


@contextlib.contextmanager
def _pretrain_on_cpu() -> Iterator[None]:
    join: Any = dist.init_process_group
    torch_on_cpu = SimpleNamespace(**vars(torch) | {"device": lambda *_: torch.device("cpu")})
    with (
        cpu_as_cuda(),
        torch.compiler.set_stance("force_eager"),
        mock.patch.multiple(
            torch.cuda,
            device_count=lambda: 1,
            set_device=_nothing,
            get_device_capability=lambda *_: (9, 0),
            get_device_properties=lambda *_: SimpleNamespace(major=9, minor=0),
            get_rng_state=_get_rng_state,
            set_rng_state=_set_rng_state,
            manual_seed=torch.default_generator.manual_seed,
            Stream=_Stream,
            stream=lambda _: contextlib.nullcontext(),
            current_stream=_Stream,
        ),
        mock.patch.multiple(torch, empty=_on_cpu(torch.empty), ones=_on_cpu(torch.ones), full=_on_cpu(torch.full)),
        mock.patch.multiple(random, _get_cuda_rng_state=_get_rng_state, _set_cuda_rng_state=_set_rng_state),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        mock.patch.object(random, "logging"),  # it warns that the two generators, here one, move together
        mock.patch.object(moe_utils, "te_general_gemm", None),
        mock.patch.object(rotary_pos_embedding, "torch", torch_on_cpu),
        mock.patch.object(dist, "init_process_group", lambda **given: join(**given | {"backend": "gloo"})),
        mock.patch.multiple(
            training,
            initialize_megatron=functools.partial(training.initialize_megatron, allow_no_cuda=True),
            set_jit_fusion_options=_nothing,
            warmup_training_kernels=_nothing,
            report_memory=_nothing,
        ),
    ):
        yield


@contextlib.contextmanager
def _resumable_adam() -> Iterator[None]:
    """Over torch's Adam, the distributed optimizer cannot load before its first step, and then shares one step count
    among all parameters, each of which increments it."""
    state_dict, load_state_dict = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def describe(optimizer: DistributedOptimizer) -> Any:
        adam = optimizer.optimizer
        for weight in (weight for group in adam.param_groups for weight in group["params"]):
            if not adam.state[weight]:
                moments = {key: torch.zeros_like(weight) for key in optimizer.optimizer_state_keys}
                adam.state[weight] = moments | {"step": torch.tensor(0.0)}
        return state_dict(optimizer)

    def load(optimizer: DistributedOptimizer, stored: Any) -> None:
        load_state_dict(optimizer, stored)
        for state in optimizer.optimizer.state.values():
            state["step"] = state["step"].clone()

    with mock.patch.multiple(DistributedOptimizer, state_dict=describe, load_state_dict=load):
        yield


@contextlib.contextmanager
def refuse_scrambled_optimizer() -> Iterator[None]:
    """Weights are loaded by name and their master copies by position, so another layout shows as a disagreement."""
    load_state_dict = DistributedOptimizer.load_state_dict

    def load(optimizer: DistributedOptimizer, stored: Any) -> None:
        load_state_dict(optimizer, stored)
        if stored.get("param_state_sharding_type") != "dp_reshardable":
            return
        groups = zip(optimizer.shard_float16_groups, optimizer.shard_fp32_from_float16_groups, strict=True)
        for weight, master in (pair for group in groups for pair in zip(*group, strict=True)):
            if weight is not None and master is not None and not torch.allclose(weight.float(), master, 2**-6, 1e-6):
                raise ValueError(
                    "the checkpoint's optimizer state does not belong to these parameters: it was saved under another "
                    "--spec or version. Save it there with --dist-ckpt-optim-fully-reshardable, or pass --no-load-optim"
                )

    with mock.patch.object(DistributedOptimizer, "load_state_dict", load):
        yield


@contextlib.contextmanager
def pretrain_environment() -> Iterator[None]:
    """Wrap the parsing of the flags too. With a GPU and Transformer Engine, only the first and last apply."""
    with contextlib.ExitStack() as stack:
        # It runs make, and the wheel has the helpers built and no Makefile.
        stack.enter_context(mock.patch.object(initialize, "_compile_dependencies", dist.barrier))
        if not torch.cuda.is_available():
            stack.enter_context(_pretrain_on_cpu())
        if not distrib_optimizer.HAVE_APEX_OR_TE:
            stack.enter_context(_resumable_adam())
        if not HAVE_TE:  # MTP would ask whether its layers are instances of mocks
            stack.enter_context(
                mock.patch.object(multi_token_prediction, "is_inference_column_parallel_linear", _nothing)
            )
        stack.enter_context(refuse_scrambled_optimizer())
        yield


def drop_missing_fusions(args: Namespace) -> None:
    """Megatron turns these on by default, and fails without the extensions of apex or Transformer Engine."""
    available = {
        "gradient_accumulation_fusion": importlib.util.find_spec("fused_weight_gradient_mlp_cuda"),
        "masked_softmax_fusion": importlib.util.find_spec("scaled_masked_softmax_cuda"),
        "apply_rope_fusion": HAVE_TE,
    }
    vars(args).update({name: False for name, found in available.items() if not (found and torch.cuda.is_available())})
