"""Compare our mixer with Megatron's own, on flash-linear-attention's kernels: checkpoints both ways, then training.

Without a GPU, the library's PyTorch references stand in for its kernels. Use --length 8 there.
"""

import contextlib
import dataclasses
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal
from unittest import mock

import fla.ops.common.chunk_o
import torch
import torch.nn.functional as F
import tyro
from benchmarks.megatron_mixer import gdp  # before the rest of Megatron
from benchmarks.tuning import brief_tuning
from fla.modules.norm import layernorm_gated
from fla.ops.gated_delta_product.naive import naive_recurrent_gated_delta_product
from torch import Tensor, nn

# isort: split
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.hybrid.hybrid_layer_specs import gated_delta_product_stack_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.mamba_layer import MambaLayer
from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_gdp.models import GDPModel, ModelConfig, load_checkpoint, save_megatron
from megatron_gdp.models.groups import distributed
from megatron_gdp.models.hybrid import gdp_local_stack_spec
from megatron_gdp.models.weight_files import TE_KEYS
from megatron_gdp.training.megatron_lm import pretrain_environment

# Triton before 3.7.1 miscompiles the library's backward on Hopper where K is 64, so it refuses every size.
# K is 128 here, and the gradients are checked.
CONFIG = ModelConfig(
    "M-M-", 256, 256, 512,
    mamba_num_heads=8, mamba_num_groups=2, mamba_state_dim=128, mamba_head_dim=64, gdp_num_householder=3,
)  # fmt: skip
STORED_ARGUMENTS = Namespace(
    **vars(CONFIG), bf16=True, untie_embeddings_and_output_weights=True, tokenizer_type="NullTokenizer",
    normalization="RMSNorm", swiglu=True,
    spec=["megatron.core.models.hybrid.hybrid_layer_specs", "gated_delta_product_stack_spec"],
)  # fmt: skip
ROWS, WINDOW = 4, 20
LEARNING_RATE = 3e-4  # at 1e-3, with few tokens a step, rounding alone drives the two runs apart
GRADIENT_LIMIT, LOSS_LIMIT = 0.1, 0.02


type Layout = Literal["local", "te"]


def local_spec() -> ModuleSpec:
    """Megatron's modules throughout, without Transformer Engine's."""
    layers, replace = gdp_local_stack_spec.submodules, dataclasses.replace
    linears = gdp.GatedDeltaProductMixerSubmodules(
        tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
    )

    def changed(layer: ModuleSpec, **parts: object) -> ModuleSpec:
        return replace(layer, submodules=replace(layer.submodules, sharded_state_dict_keys_map={}, **parts))

    mixer = ModuleSpec(gdp.GatedDeltaProductMixer, submodules=linears)
    layers = replace(
        layers,
        mamba_layer=replace(changed(layers.mamba_layer, norm=WrappedTorchNorm, mixer=mixer), module=MambaLayer),
        mlp_layer=changed(layers.mlp_layer, pre_mlp_layernorm=WrappedTorchNorm),
        final_norm=WrappedTorchNorm,
    )
    return replace(gdp_local_stack_spec, submodules=layers)


def megatron_model(layout: Layout, dtype: torch.dtype) -> HybridModel:
    model = HybridModel(
        CONFIG.transformer_config(params_dtype=dtype, bf16=dtype == torch.bfloat16),
        gated_delta_product_stack_spec if layout == "te" else local_spec(),
        CONFIG.vocab_size,
        max_sequence_length=8192,
        hybrid_layer_pattern=CONFIG.hybrid_layer_pattern,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.to(dtype)
    return model.to(torch.cuda.current_device())


def recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, num_householder: int, **unused: object) -> Any:
    return naive_recurrent_gated_delta_product(q, k, v, g, beta, q.shape[-1] ** -0.5, num_householder=num_householder)


def l2_norm(x: Tensor) -> Tensor:
    return (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)


@contextlib.contextmanager
def references(model: HybridModel) -> Iterator[None]:
    """PyTorch in place of the library's kernels, and the recurrence token by token."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(gdp, "l2_norm", l2_norm))
        stack.enter_context(mock.patch.object(layernorm_gated, "rmsnorm_fn", layernorm_gated.rms_norm_ref))
        for module in model.modules():
            if isinstance(module, gdp.GatedDeltaProductMixer):
                stack.enter_context(mock.patch.object(module, "gdp_kernel", recurrence))
        yield


def logits(model: HybridModel, rows: Tensor) -> Tensor:
    return model(rows[:, :-1], None, None).float()


def loss(model: HybridModel, rows: Tensor) -> Tensor:
    return F.cross_entropy(logits(model, rows).flatten(0, 1), rows[:, 1:].flatten())


def parameters(model: HybridModel) -> dict[str, Tensor]:
    """Under their names in the local layout."""
    named = dict(model.named_parameters())
    for alone, fused in TE_KEYS.items():
        named = {name.replace(fused, alone): weight for name, weight in named.items()}
    return named


def outcome(model: HybridModel, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    names, weights = zip(*parameters(model).items(), strict=True)
    gradients = torch.autograd.grad(loss(model, rows), weights)
    return logits(model, rows).detach(), dict(zip(names, gradients, strict=True))


def distance(got: Tensor, exact: Tensor) -> float:
    return float((got.float() - exact.float()).norm() / exact.float().norm())


def compare(title: str, ours: GDPModel, theirs: HybridModel, rows: Tensor) -> bool:
    """Within rounding: we are at most a quarter further from Megatron's modules in fp32 than they are in bf16."""
    exact = megatron_model("local", torch.float32)
    exact.load_state_dict(exact.state_dict() | parameters(theirs))
    with references(exact):
        exact_logits, exact_gradients = outcome(exact, rows)
    outcomes = outcome(ours, rows), outcome(theirs, rows)
    errors = [distance(got, exact_logits) for got, _ in outcomes]
    worst = [max(distance(got[name], exact_gradients[name]) for name in exact_gradients) for _, got in outcomes]
    print(f"{title}: the logits are {distance(outcomes[0][0], outcomes[1][0]):.2e} apart")
    print(f"  logits from fp32:         ours {errors[0]:.2e}, Megatron {errors[1]:.2e}")
    print(f"  worst gradient from fp32: ours {worst[0]:.2e}, Megatron {worst[1]:.2e}", flush=True)
    return errors[0] <= 1.25 * errors[1] and errors[1] < 0.05 and all(error < GRADIENT_LIMIT for error in worst)


def train(model: HybridModel, batches: Tensor) -> Tensor:
    """AdamW on fp32 copies of the weights, with a warm-up and clipping."""
    weights = list(model.parameters())
    mains = [weight.detach().float().clone() for weight in weights]
    adam, losses = torch.optim.AdamW(mains, betas=(0.9, 0.95)), []
    for step, rows in enumerate(batches):
        adam.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / WINDOW, 1.0)
        value = loss(model, rows)
        losses.append(value.item())
        for main, gradient in zip(mains, torch.autograd.grad(value, weights), strict=True):
            main.grad = gradient.float()
        nn.utils.clip_grad_norm_(mains, 1.0)
        adam.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, mains)
    return torch.tensor(losses)


def run(theirs: HybridModel, layout: Layout, batches: Tensor, folder: Path) -> bool:
    probe = batches[0]
    metadata = {"dp_cp_group": torch.distributed.group.WORLD}
    stored = {"model": theirs.sharded_state_dict(metadata=metadata), "args": STORED_ARGUMENTS}
    dist_checkpointing.save(stored, str(folder))
    ours, _ = load_checkpoint(folder)
    passed = compare("Megatron's checkpoint in ours", ours, theirs, probe)

    curves = train(ours, batches), train(theirs, batches)
    print(f"Mean loss of each {WINDOW} steps:\n  step    ours  Megatron")
    means = [torch.stack([part.mean() for part in curve.split(WINDOW)]) for curve in curves]
    for index, (our, their) in enumerate(zip(*means, strict=True)):
        print(f"  {min((index + 1) * WINDOW, len(batches)):4}  {our:.4f}    {their:.4f}")
    print(f"  The largest gap in one step is {(curves[0] - curves[1]).abs().max():.4f}", flush=True)
    passed &= bool((means[0] - means[1]).abs().max() < LOSS_LIMIT)

    save_megatron(ours, None, folder / "export", layout)
    request = {"model": theirs.sharded_state_dict(metadata=metadata)}
    theirs.load_state_dict(dist_checkpointing.load(request, str(folder / "export" / "release"))["model"])
    return compare("Our trained checkpoint in Megatron", ours, theirs, probe) and passed


def main(steps: int = 200, length: int = 128, layout: Layout = "local") -> int:
    """Train on Python's help text, in rows of --length bytes. `--layout te` needs a GPU and Transformer Engine."""
    start, gpu = time.perf_counter(), torch.cuda.is_available()
    fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1 = True
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    batches = text[torch.randint(len(text) - length, (steps, ROWS, 1)) + torch.arange(length + 1)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(distributed())
        stack.enter_context(brief_tuning(1) if gpu else pretrain_environment())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Megatron compiles its small fusions
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        theirs = megatron_model(layout, torch.bfloat16)
        if not gpu:
            stack.enter_context(references(theirs))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        passed = run(theirs, layout, batches.to(torch.cuda.current_device()), folder)
    device = torch.cuda.get_device_name() if gpu else "the CPU, with references"
    print(f"{'Passed' if passed else 'FAILED'} on {device}, in {time.perf_counter() - start:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
