"""The parts of the engine that need no model."""

from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_gdp.inference.buckets import Shape, bucket
from megatron_gdp.inference.text import OutputText
from megatron_gdp.models import ByteTokenizer

repeatable = settings(deadline=None, derandomize=True, database=None)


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
