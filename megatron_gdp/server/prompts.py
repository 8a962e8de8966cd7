"""A body's prompts as token ids. One that cannot fit is refused from its length in characters, where that tells."""

from typing import Any, NamedTuple

from ..inference import SamplingParams, arguments
from ..models import ByteTokenizer, HuggingFaceTokenizer
from .conversation import ChatEncoder
from .errors import ApiError
from .messages import Setup
from .schema import Body, ChatBody
from .spelling import Offsets

MAX_LOGPROBS = 2**21  # in one answer, whose JSON is built in memory


class Prompt(NamedTuple):
    token_ids: list[int]
    params: SamplingParams
    echo: str  # empty unless asked for
    offsets: list[int]  # of its tokens in `echo`, if their logprobs were asked for


class PromptEncoder:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._tokenizer = tokenizer = setup.tokenizer
        self._chat = None
        self._longest_token = 1 if isinstance(tokenizer, ByteTokenizer) else None
        if isinstance(tokenizer, HuggingFaceTokenizer):
            self._chat = ChatEncoder(tokenizer)
            self._longest_token = max(map(len, tokenizer.backend.get_vocab()))

    def encode(self, body: Body) -> list[Prompt]:
        prompts, logprobs, given = [], 0, body.prompts()
        for index, source in enumerate(given):
            name = "messages" if body.chat else "prompt" if len(given) == 1 else f"prompt[{index}]"
            ids, offsets = self._tokenize(name, source, body)
            if isinstance(ids, list) and len(ids) >= self._setup.max_context:
                raise self._too_long(name, f"{len(ids)} tokens")
            ids = arguments.encode(name, ids, self._tokenizer, self._setup.vocab_size)
            params, echo = body.sampling(self._setup.longest - len(ids)), ""
            if body.top_count is not None:
                tokens = min(params.max_tokens, self._setup.max_context - len(ids)) + body.echoes * len(ids)
                logprobs += body.n * tokens * (1 + body.top_count)
                if logprobs > MAX_LOGPROBS:
                    message = f"the answer may hold over {MAX_LOGPROBS} logprobs; expected a lower n or max_tokens"
                    raise ApiError(400, message, "logprobs")
            if body.echoes and self._tokenizer:
                echo = source if isinstance(source, str) else self._tokenizer.decode(ids)
            if params.prompt_logprobs and not offsets:
                offsets = Offsets(self._tokenizer).extend(ids)
            prompts.append(Prompt(ids, params, echo, offsets))
        return prompts

    def _tokenize(self, name: str, source: Any, body: Body) -> tuple[Any, list[int]]:
        """Token ids that are yet to be checked, and their offsets if they are needed and the tokenizer has them."""
        if isinstance(body, ChatBody):
            return self._conversation(body), []
        if not isinstance(source, str) or self._tokenizer is None:
            return source, []
        self._check_characters(name, len(source))
        if not isinstance(self._tokenizer, HuggingFaceTokenizer):
            return self._tokenizer.encode(source), []
        [encoding] = self._tokenizer.backend.encode_batch([source])
        return encoding.ids, [start for start, _ in encoding.offsets] if body.echoes else []

    def _conversation(self, body: ChatBody) -> list[int]:
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer; send token ids to /v1/completions")
        self._check_characters("messages", sum(len(message.content) for message in body.messages))
        messages = [
            {"role": "system" if message.role == "developer" else message.role, "content": message.content}
            for message in body.messages
        ]
        if self._chat is None:
            return self._tokenizer.chat_prompt(messages, **body.chat_template_kwargs)
        rendered = self._chat.render(messages, body.chat_template_kwargs)
        self._check_characters("messages", self._chat.length(rendered))
        return self._chat.encode(rendered)

    def _check_characters(self, name: str, count: int) -> None:
        if self._longest_token and count >= self._longest_token * self._setup.max_context:
            raise self._too_long(name, f"{count} characters")

    def _too_long(self, name: str, size: str) -> ApiError:
        message = f"{name} has {size}; expected at most {self._setup.max_context - 1} tokens"
        return ApiError(400, message, name.partition("[")[0], "context_length_exceeded")
