from megatron_gdp.ops.arithmetic.assembler import pack_descriptors

PTX = """
    bfe.u32 %r5, %r4, 4, 14;
    cvt.u64.u32 %rd1, %r5;
    or.b64 %rd2, %rd1, -9223371899415822336;
    add.s64 %rd20, %rd1, 4611686293305294850;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r6,%r7,%r8,%r9}, %rd2, %rd20, %p1, 1, 1, 0, 0;
"""


def test_descriptors_are_packed_from_their_words_where_they_are_used():
    before, product = pack_descriptors(PTX).strip().rsplit("\n", 1)
    assert before == PTX.strip().rsplit("\n", 1)[0]
    assert f"add.u32 low, %r5, 0; mov.b64 own0, {{low, {0x80000020}}};" in product
    assert f"add.u32 low, %r5, 2; mov.b64 own1, {{low, {0x40000040}}};" in product
    assert "{%r6,%r7,%r8,%r9}, own0, own1, %p1" in product


def test_a_descriptor_that_is_written_twice_is_left_alone():
    assert "}, %rd2, own1, %p1" in pack_descriptors(PTX + "    mov.b64 %rd2, %rd7;\n")
