"""OpenAI's embeddings route."""

import base64
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.responses import Response

from finetune.server.batcher import Job
from finetune.server.errors import ApiError
from finetune.server.responses import NUMBER_BYTES, build_list_response, check_response_size
from finetune.server.service import RequestContext, select_model
from finetune.utils.urls import MAX_ROWS

_BASE64_NUMBER_BYTES = 6  # 16/3 for a float32, rounded up


class EmbeddingRequest(BaseModel):
    model: str | None = None
    input: str | list[str] = Field(min_length=1, description="Text only: token IDs are not supported")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Must equal the model's dimension")
    input_type: Literal["query", "document"] | None = Field(None, description="For models with a prompt for each")


async def handle_embeddings(context: RequestContext, body: EmbeddingRequest) -> Response:
    """Return unit vectors. A text that exceeds the model's maximum length is refused, never truncated."""
    model_name, embedder = select_model(context.service.embedders, body.model)
    texts = [body.input] if isinstance(body.input, str) else body.input
    if len(texts) > MAX_ROWS:
        raise ApiError(422, f"`input` must have at most {MAX_ROWS} texts, got {len(texts)}.", "input")
    if body.dimensions not in (None, embedder.dimension):
        message = f"`dimensions` must be {embedder.dimension} or absent, got {body.dimensions}."
        raise ApiError(422, message, "dimensions")
    as_floats = body.encoding_format == "float"
    vector_bytes = embedder.dimension * (NUMBER_BYTES if as_floats else _BASE64_NUMBER_BYTES)
    check_response_size(len(texts), vector_bytes, "input")
    context.reserve_response(len(texts) * vector_bytes)
    token_ids = await context.run_cpu_work(lambda: embedder.tokenizer.encode_texts(texts, body.input_type or ""))
    token_counts = [len(ids) for ids in token_ids]
    vectors = await context.run_job(Job(token_counts, embedder.encode_ids, token_ids))

    async def get_indices(index_range: slice) -> range:
        return range(len(vectors))[index_range]

    def format_embedding(index: int) -> dict[str, Any]:
        vector = vectors[index]
        embedding = vector.tolist() if as_floats else base64.b64encode(vector.astype("<f4")).decode()
        return {"object": "embedding", "index": index, "embedding": embedding}

    usage = {"prompt_tokens": sum(token_counts), "total_tokens": sum(token_counts)}
    fields = {"object": "list", "model": model_name, "usage": usage}
    return await build_list_response("data", len(vectors), vector_bytes, get_indices, format_embedding, fields)
