"""Scores pairs: a cross-encoder reads each pair, and an embedding model compares its halves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hotloop.client.pooling.builder import Given
from hotloop.client.pooling.outputs import Pooled, PoolingOutput
from hotloop.client.pooling.params import Recipe, unit
from hotloop.protocol.config import ModelInfo
from hotloop.protocol.errors import InvalidRequestError


class Scoring:
    """One query with each document, or each query with its own."""

    def __init__(
        self, queries: Sequence[Any], documents: Sequence[Any], model: ModelInfo, field: str
    ) -> None:
        """field: what the caller calls the queries."""
        model.check_task("score")
        if len(queries) not in (1, len(documents)):
            problem = f"has {len(queries)} entries for {len(documents)} documents; give one, "
            raise InvalidRequestError(field, problem + "or one for each")
        count, places = len(queries), range(len(documents))
        assert model.pooling is not None
        self._info, self._is_cross = model.pooling, bool(model.pooling.labels)
        self._pairs = [(index % count, count + index) for index in places]
        both = [*queries, *documents]
        self.rows: list[Given] = (
            [(both[first], both[second]) for first, second in self._pairs]
            if self._is_cross
            else [(each,) for each in both]
        )
        """What the model is to read."""
        self.query_rows = 0 if self._is_cross else count
        """How many of them, at their start, are a query alone."""

    def by_side(self, recipes: list[Recipe]) -> list[Recipe]:
        """Those of `rows`, each with the prompt of its side if the sides are read apart."""
        if self._is_cross:
            return recipes
        return [
            recipe.on("query" if row < self.query_rows else "document", self._info)
            for row, recipe in enumerate(recipes)
        ]

    def scores(self, outputs: Sequence[Pooled]) -> list[Pooled]:
        """One for each document, from one for each of `rows`."""
        if self._is_cross:
            return list(outputs)
        return [_cosine(outputs[first], outputs[second]) for first, second in self._pairs]


def _cosine(query: Pooled, document: Pooled) -> Pooled:
    if query.error or document.error:
        return replace(query if query.error else document, request_id=document.request_id)
    product = unit(query.outputs.data) * unit(document.outputs.data)
    return replace(
        document,
        outputs=PoolingOutput(product.sum(keepdims=True)),
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        num_cached_tokens=query.num_cached_tokens + document.num_cached_tokens,
    )
