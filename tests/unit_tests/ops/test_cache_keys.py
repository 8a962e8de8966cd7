"""A kernel has one key in Triton's cache, whatever the process ran before it."""

import triton.language as tl
from triton.runtime.jit import JITFunction

import megatron_gdp.ops.arithmetic.launch  # noqa: F401

OFFSET = tl.constexpr(1)


def key(callee_first):
    @JITFunction
    def shifted(x):
        return x + OFFSET

    @JITFunction
    def kernel(x):
        return shifted(x)

    if callee_first:
        hash(shifted)
    return kernel.cache_key


def test_the_key_is_the_same_after_a_device_function_was_used():
    assert key(callee_first=True) == key(callee_first=False)
