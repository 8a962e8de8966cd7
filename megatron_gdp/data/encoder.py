"""Documents to token ids on several threads, in the order of the documents."""

import itertools
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import numpy as np
import tokenizers

from ..models import ByteTokenizer, HuggingFaceTokenizer, Tokenizer
from .documents import Piece
from .options import TextOptions, require

BLOCK_CHARACTERS = 1 << 17


class Block(NamedTuple):
    """Consecutive sequences. Each is a `Piece`, and none is empty."""

    tokens: np.ndarray
    lengths: np.ndarray
    ends_document: np.ndarray


def open_tokenizer(options: TextOptions) -> Tokenizer:
    if options.tokenizer_model is None:
        require("eos_token", options.eos_token, options.eos_token is None, "--tokenizer-model with it")
        return ByteTokenizer()
    tokenizer = HuggingFaceTokenizer.load(options.tokenizer_model, options.eos_token)
    if tokenizer.eos_token is None and len(tokenizer.eos_ids) == 1:  # GPT-2 names it only in generation_config.json
        end = tokenizer.backend.id_to_token(*tokenizer.eos_ids)
        return HuggingFaceTokenizer(tokenizer.definition, end, tokenizer.companions)
    return tokenizer


def vocabulary(tokenizer: Tokenizer) -> dict[str, int] | None:
    """Equal for two tokenizers whose ids mean the same."""
    return tokenizer.backend.get_vocab() if isinstance(tokenizer, HuggingFaceTokenizer) else None


def token_type(tokenizer: Tokenizer) -> type[np.uint16 | np.int32]:
    return np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.int32


def _batch_encoder(tokenizer: Tokenizer, parse_special: bool) -> Callable[[list[str]], list[np.ndarray]]:
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts]
    definition = json.loads(tokenizer.backend.to_str())
    model = definition["model"]
    if model.get("dropout"):
        model["dropout"] = None
    if isinstance(model["vocab"], list) and not parse_special:
        # A unigram model would still find a special token among its own pieces, so those get names that no text has.
        for token in definition["added_tokens"]:
            if token["special"] and token["id"] < len(model["vocab"]):
                token["content"] = model["vocab"][token["id"]][0] = f"\0{token['content']}"
    parsed = tokenizers.Tokenizer.from_str(json.dumps(definition))
    parsed.encode_special_tokens = not parse_special
    return lambda texts: [np.array(encoding.ids, np.int32) for encoding in parsed.encode_batch_fast(texts)]


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    characters = 0

    def block_number(piece: Piece) -> int:
        nonlocal characters
        characters += len(piece.text)
        return characters // BLOCK_CHARACTERS

    return (list(batch) for _, batch in itertools.groupby(pieces, block_number))


def encode_documents(
    pieces: Iterable[Piece], tokenizer: Tokenizer, parse_special: bool = False, workers: int | None = None
) -> Iterator[Block]:
    """Each document ends in one end-of-text token, if there is one. At most two blocks a worker are in memory."""
    encode, dtype = _batch_encoder(tokenizer, parse_special), token_type(tokenizer)
    workers = workers or len(os.sched_getaffinity(0))

    def encode_block(batch: list[Piece]) -> Block:
        try:
            sequences = encode([piece.text for piece in batch])
        except Exception as error:  # the library raises bare Exceptions
            raise ValueError(f"the tokenizer cannot encode the text ({error})") from error
        ends = np.array([piece.ends_document for piece in batch])
        if tokenizer.eos_id is not None:
            end = np.array([tokenizer.eos_id], np.int32)
            for i in np.flatnonzero(ends):
                if len(sequences[i]) == 0 or sequences[i][-1] != tokenizer.eos_id:
                    sequences[i] = np.concatenate([sequences[i], end])
        lengths = np.array([len(ids) for ids in sequences], np.int32)
        return Block(np.concatenate(sequences).astype(dtype), lengths[lengths > 0], ends[lengths > 0])

    pending: deque[Future[Block]] = deque()
    # The library lets go of the interpreter lock while it encodes. Its own threads would ignore `workers`.
    with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"), ThreadPoolExecutor(workers) as pool:
        for batch in _batches(pieces):
            if len(pending) == 2 * workers:
                yield pending.popleft().result()
            pending.append(pool.submit(encode_block, batch))
        while pending:
            yield pending.popleft().result()
