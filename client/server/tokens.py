"""Tokenizing and detokenizing on request, with the same result as a completion would use."""

from hotloop.client.prompts import has_media
from hotloop.client.server.conversation import Template
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.replies import Detokenized, Tokenized
from hotloop.client.server.requests import DetokenizeRequest, TokenizeRequest
from hotloop.client.text.detokenizer import Detokenizer
from hotloop.protocol.errors import InvalidRequestError

_CHAT_FIELDS = (
    "messages",
    "tools",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
    "mm_processor_kwargs",
)


def tokenize(engine: ServedEngine, template: Template, request: TokenizeRequest) -> Tokenized:
    tokenizer, prompt = engine.need_tokenizer("prompt"), {}
    if request.prompt is not None:
        for name in _CHAT_FIELDS:
            if getattr(request, name) is not None:
                raise InvalidRequestError(name, "cannot be combined with prompt")
        text, add_special_tokens = request.prompt, request.add_special_tokens is not False
    elif request.messages is not None:
        prompt = template.render(request)
        text = prompt["prompt"]
        add_special_tokens = bool(request.add_special_tokens)
    else:
        raise InvalidRequestError("prompt", "give either prompt or messages")
    engine.refuse_huge(text)
    (ids,) = tokenizer.encode([text], add_special_tokens)
    if has_media(prompt):
        ids = engine.with_media(prompt | {"prompt_token_ids": ids})
    names = tokenizer.pretrained.convert_ids_to_tokens(ids) if request.return_token_strs else None
    return Tokenized(len(ids), engine.config.max_model_len, ids, names)


def detokenize(engine: ServedEngine, request: DetokenizeRequest) -> Detokenized:
    tokenizer = engine.need_tokenizer("tokens")
    size = max(engine.config.model.vocab_size, len(tokenizer.pretrained))
    if (highest := max(request.tokens, default=0)) >= size:
        raise InvalidRequestError(
            "tokens", f"token id {highest} is outside the vocabulary (0 to {size - 1})"
        )
    return Detokenized(Detokenizer(tokenizer.all_pieces).push(request.tokens))
