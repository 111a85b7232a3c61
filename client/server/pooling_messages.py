"""The bodies of the routes that embed, classify, score and rerank."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hotloop.client.server import limits
from hotloop.client.server.replies import Usage, WeightsVersion
from hotloop.client.server.requests import Count, Label, ModelRequest

Texts = Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_PROMPTS)]
Inputs = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]


class PoolingRequest(ModelRequest, kw_only=True):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: Annotated[str, Meta(max_length=limits.MAX_REQUEST_ID)] | None = None
    user: Label | None = None


class ClassifyRequest(PoolingRequest, kw_only=True):
    """`input` is a text, token ids, or a list of either."""

    input: Inputs


class EmbeddingRequest(PoolingRequest, kw_only=True):
    """`input` is a text, token ids, or a list of either."""

    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    normalize: bool | None = None
    embed_dtype: Literal["float32", "float16"] | None = None
    endianness: Literal["native", "little", "big"] | None = None


class ScoreRequest(PoolingRequest, kw_only=True):
    """Give `text_1` and `text_2`, or under their other names `queries` and `documents`."""

    text_1: str | Texts | None = None
    text_2: str | Texts | None = None
    queries: str | Texts | None = None
    documents: str | Texts | None = None


class RerankRequest(PoolingRequest, kw_only=True):
    """A `top_n` of 0 asks for every document."""

    query: str
    documents: Texts
    top_n: Count | None = None
    return_documents: bool | None = None


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | Annotated[str, Meta(description="Its bytes, in base64.")]


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Score(Struct, tag_field="object", tag="score"):
    index: int
    score: float


class Listed(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    weights_version: WeightsVersion
    usage: Usage


class Embeddings(Listed):
    data: list[Embedding]


class Classifications(Listed):
    data: list[Classification]


class Scores(Listed):
    data: list[Score]


class Document(Struct):
    text: str


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(Listed):
    results: list[Ranked]


ROUTES: dict[str, tuple[type[PoolingRequest], Any, str]] = {
    "/v1/embeddings": (EmbeddingRequest, Embeddings, "A vector for each input."),
    "/classify": (ClassifyRequest, Classifications, "Each input's class probabilities."),
    **{
        f"{version}/score": (ScoreRequest, Scores, "A score for each pair of texts.")
        for version in ("", "/v1")
    },
    **{
        f"{version}/rerank": (RerankRequest, Ranking, "Documents by their relevance to a query.")
        for version in ("", "/v1", "/v2")
    },
}
"""By path: the request, the reply and a summary."""
