"""`AsyncLLM` with building and running apart, so that a reply starts only once it is checked."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from hotloop.client.async_llm import AsyncLLM
from hotloop.client.request import Request
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.params import SamplingParams


class ServedEngine(AsyncLLM):
    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(
                field, "needs a tokenizer, but the server runs with --skip-tokenizer-init"
            )
        return self._tokenizer

    def check_alive(self) -> None:
        self._session.check_alive()

    def build(
        self,
        label: str,
        prompts: Sequence[Any],
        params: SamplingParams,
        tokenization: Mapping[str, Any],
        priority: int,
    ) -> list[Request]:
        """Tokenize and check every prompt, and start none. Safe on any thread."""
        options = self._builder.options(params)
        requests = []
        for index, prompt in enumerate(self._builder.prompts(prompts, tokenization)):
            try:
                if isinstance(prompt, InvalidRequestError):
                    raise prompt
                requests.append(self._builder.request(label, prompt, options, priority))
            except InvalidRequestError as error:
                if error.field not in ("prompt", "prompt_token_ids"):
                    raise
                where = f" (at index {index})" if len(prompts) > 1 else ""
                raise InvalidRequestError("prompt", error.problem + where) from None
        return requests

    async def run(self, requests: list[Request]) -> AsyncGenerator[list[int], None]:
        """Yields the positions of the requests that have an output due. Closing aborts them all."""
        unfinished = {request: index for index, request in enumerate(requests)}
        due: dict[Request, None] = {}
        with self._driver.event() as event:

            def notify(request: Request) -> None:
                due[request] = None
                event.set()

            try:
                self._session.submit(requests, notify)
                self._driver.poll_soon()
                while unfinished:
                    await self._driver.wait(event)
                    positions = []
                    for request in due:
                        if request.error is not None:
                            raise request.error
                        positions.append(unfinished[request])
                        if request.finished:
                            del unfinished[request]
                    due.clear()
                    yield positions
            finally:
                self._abort(requests)
