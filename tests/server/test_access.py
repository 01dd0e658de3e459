import asyncio
import gzip
import json
from contextlib import AsyncExitStack

import pytest
from starlette.requests import Request

from finetune.server import access
from finetune.server.errors import ApiError


def create_request(byte_count, is_compressed=False):
    body = json.dumps("a" * byte_count).encode()

    async def receive():
        return {"type": "http.request", "body": gzip.compress(body) if is_compressed else body}

    return Request({"type": "http", "headers": [(b"content-encoding", b"gzip")] * is_compressed}, receive)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_body_reader_limits_the_total_of_large_bodies_and_exempts_small_ones(monkeypatch, is_compressed):
    monkeypatch.setattr(access, "MAX_RESERVED_BODY_BYTES", 100_010)

    async def exhaust_budget_twice(reader):
        for _ in range(2):
            async with AsyncExitStack() as stack:
                for byte_count in (50_000, 50_000, 100):
                    assert (
                        await stack.enter_async_context(reader.read_json(create_request(byte_count, is_compressed)))
                    ).content == "a" * byte_count
                with pytest.raises(ApiError) as raised:
                    await stack.enter_async_context(reader.read_json(create_request(30_000, is_compressed)))
                assert raised.value.status == 429

    asyncio.run(exhaust_budget_twice(access.BodyReader()))
