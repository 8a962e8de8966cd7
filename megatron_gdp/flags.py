"""What the command lines share."""

import contextlib
import difflib
import io
import re
from collections.abc import Iterator


def _complaint(panel: str) -> str:
    # tyro draws it in a box, of ASCII if need be, between a title and a pointer to --help.
    body = re.sub(r"\x1b\[[\d;]*m", "", panel).partition("\n")[2].partition("For full helptext")[0]
    text = re.sub(r"(?m)([\u2500-\u257f\s]|^\||\|$|\+?-{3,}\+?)+", " ", body).strip()
    text, _, hints = text.partition(" Argument helptext")[0].partition(" Perhaps you meant")
    flag = r"(?<!\S)--?[a-zA-Z][\w.-]*"
    if text.startswith("Unrecognized options") and (unknown := re.findall(flag, text)):
        # Their values are left out, since one may be a key.
        near = difflib.get_close_matches(unknown[0], set(re.findall(flag, hints)) - {"--help", *unknown}, 1)
        return f"Unrecognized options: {', '.join(unknown)}" + "".join(f"; did you mean {one}?" for one in near)
    return text


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Around tyro's parsing: turns its complaint into a ValueError of one line."""
    panel = io.StringIO()
    try:
        with contextlib.redirect_stderr(panel):
            yield
    except SystemExit as stop:
        if not stop.code:
            raise
        raise ValueError(f"{_complaint(panel.getvalue())} (see --help)") from None
