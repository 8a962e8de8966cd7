"""Whether two contenders computed the same thing."""

import hashlib
import json
import math

from .timing import Measurement

LEAST_AGREEMENT = 2 / 3  # random weights give near ties that rounding decides


def _output(result: Measurement) -> list | None:
    return result.get("tokens", result.get("sample"))


def _next_token_agreement(ours: list[list[int]], theirs: list[list[int]]) -> float:
    """The share of decoded tokens that are equal, among those that follow equal tokens."""
    equal = [
        one[index] == other[index]
        for one, other in zip(ours, theirs, strict=True)
        for index in range(1, len(one))
        if one[:index] == other[:index]
    ]
    return sum(equal) / max(len(equal), 1)


def agreement(ours: Measurement, theirs: Measurement, tolerance: float) -> Measurement:
    """How near they are, and an error if that is not near enough."""
    if not tolerance and _output(ours) != _output(theirs):
        return {"error": "its output differs from ours; pass --bits-changed if that is meant"}
    if _output(ours) is None:
        return {}
    if "tokens" in ours:
        share = _next_token_agreement(ours["tokens"], theirs["tokens"])
        wrong = {"error": f"only {share:.0%} of its tokens are ours"} if share < LEAST_AGREEMENT else {}
        return {"token_agreement": share} | wrong
    distance = math.dist(theirs["sample"], ours["sample"]) / (math.hypot(*ours["sample"]) or 1.0)
    wrong = {} if distance <= tolerance else {"error": f"its output is {distance:.2g} from ours, over {tolerance}"}
    return {"relative_difference": distance} | wrong


def hashed(result: Measurement) -> Measurement:
    """With a hash in place of the output, which is the same for every commit that keeps the bits."""
    output = _output(result)
    digest = {"output_hash": hashlib.sha256(json.dumps(output).encode()).hexdigest()[:16]} if output else {}
    return {key: value for key, value in result.items() if key not in ("tokens", "sample")} | digest
