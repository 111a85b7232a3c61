"""Find passages with an embedding model, then put the best in order with a cross-encoder."""

import numpy as np

from hotloop import LLM

query = "What is the capital of France?"
passages = [
    "Berlin is the capital of Germany.",
    "Bananas are rich in potassium.",
    "Paris is the seat of the French government.",
    "France is known for its cheese.",
]

with LLM("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    vectors = np.array([each.outputs.embedding for each in embedder.embed([query, *passages])])
nearest = [passages[index] for index in np.argsort(-vectors[1:] @ vectors[0])[:3]]

with LLM("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = [each.outputs.score for each in reranker.score(query, nearest)]

for score, passage in sorted(zip(scores, nearest, strict=True), reverse=True):
    print(f"{score:6.2f}  {passage}")
