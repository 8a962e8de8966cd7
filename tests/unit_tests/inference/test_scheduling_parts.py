"""The parts of the engine that need no model."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_gdp import SamplingParams
from megatron_gdp.inference.buckets import Shape, bucket, plan_table
from megatron_gdp.inference.request import Request
from megatron_gdp.inference.scheduler import Scheduler
from megatron_gdp.inference.text import OutputText
from megatron_gdp.models import ByteTokenizer

repeatable = settings(deadline=None, derandomize=True, database=None)


@repeatable
@given(
    st.lists(st.tuples(st.integers(1, 90), st.integers(1, 6)), max_size=30),
    st.integers(1, 20),
    st.integers(1, 8),
    st.integers(0, 50),
)
def test_every_step_fits_its_budget_and_its_bucket(sizes, slots, width, spare):
    budget = slots * width + spare
    scheduler = Scheduler(slots, budget, width)
    requests = [Request(0, [0] * n, SamplingParams(max_tokens=new), 999, None, deque()) for n, new in sizes]
    scheduler.waiting.extend(requests)
    fed, admitted = dict.fromkeys(requests, 0), []
    while (step := scheduler.schedule()).entries:
        admitted += [request for _, request in step.admitted]
        exact = Shape(len(step.entries), sum(rows for _, rows in step.entries), step.has_prefill)
        shape = bucket(exact, width, slots, budget)
        table = plan_table(step.entries, shape)
        assert exact.rows <= shape.rows <= budget and len(table) == shape.entries <= slots + 1
        assert len({slot for slot, _ in step.entries} & set(range(slots))) == exact.entries
        assert step.has_prefill or all(rows == width for _, _, rows in table)
        for request, (_, rows) in zip(step.requests, step.entries, strict=True):
            fed[request] += rows
    assert admitted == requests
    assert list(fed.values()) == [n + (new - 1) * width for n, new in sizes]


def test_the_default_limits_have_few_buckets():
    decode = {bucket(Shape(n, n, False), 1, 256, 8192) for n in range(1, 257)}
    mixed = {bucket(Shape(n, rows, True), 1, 256, 8192) for n in range(1, 257) for rows in range(n, 8193, 15)}
    assert len(decode) == 12 and len(mixed) <= 85


@repeatable
@given(st.text("abé€", max_size=20), st.lists(st.text("abé€", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    output, shown = OutputText(ByteTokenizer().stream(), stops), ""
    for byte in text.encode():
        shown += output.step(byte)
        if output.stopped:
            break
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert shown + output.flush() == (text[: min(found)[1]] if found else text)
    assert output.stopped == bool(found)
