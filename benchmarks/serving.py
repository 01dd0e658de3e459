"""`finetune serve` under load, on the banking77 checkpoint that `training.py` leaves. The clients share its cores."""

import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress

import httptools
import numpy as np
import psutil
import uvloop
from common import MODEL, read, run_parts, show

from finetune import Decider

SOAK_SECONDS = 600


@contextmanager
def started(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([sys.executable, "-m", *map(str, command), "--port", str(port)], stdout=sys.stderr)
    try:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield port, process
    finally:
        process.kill()
        process.wait()


def start_finetune_server(work):
    return started("finetune", "serve", "--model_path", work / "banking77", "--compile", "True", "--cache_mb", 64)


class Client(asyncio.Protocol):
    """A minimal HTTP client, since it competes with the server for cores."""

    @classmethod
    async def connect(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpResponseParser(self)
        self.body = b""

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, part):
        self.body += part

    def on_message_complete(self):
        self.answer.set_result((self.parser.get_status_code(), self.body))

    def post(self, path, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        self.answer = asyncio.get_running_loop().create_future()
        self.body = b""
        self.transport.write(head.encode() + b"\r\n\r\n" + body)
        return self.answer

    async def measure_latency(self, path, body):
        start_time = time.perf_counter()
        status, answer = await self.post(path, body)
        assert status == 200, answer
        return 1000 * (time.perf_counter() - start_time)


async def run_closed_loop(port, path, bodies, clients):
    async def drain_bodies(client):
        return [await client.measure_latency(path, body) for body in remaining]

    remaining = iter(bodies)
    connected = [await Client.connect(port) for _ in range(clients)]
    start_time = time.perf_counter()
    latencies = np.concatenate(await asyncio.gather(*map(drain_bodies, connected)))
    return {"per_second": len(bodies) / (time.perf_counter() - start_time), **compute_percentiles(latencies)}


def compute_percentiles(latencies):
    return dict(zip(("p50_ms", "p99_ms"), np.percentile(latencies, [50, 99]), strict=True))


def read_shuffled_texts(data):
    texts = [row["input"] for row in read(data / "banking77/test.jsonl")]
    return random.Random(0).sample(texts, len(texts))


def load(data, work):
    """The median of five rounds, each of which takes its own texts through every way in turn."""
    texts = read_shuffled_texts(data)
    decider = Decider.from_pretrained(work / "banking77", compile=True)
    decider.decide_batch(texts[:500])
    rounds = defaultdict(list)
    with start_finetune_server(work) as (port, _):
        uvloop.run(run_closed_loop(port, "/v1/decide", [{"input": text} for text in texts[:500]], 16))
        for part in (texts[start : start + 1024] for start in range(0, 2050, 512)):
            timestamps = [time.perf_counter(), *(decider.decide(text) and time.perf_counter() for text in part[:200])]
            decider.decide_batch(part)
            speed = len(part) / (time.perf_counter() - timestamps[-1])
            rounds["in process"].append({"per_second": speed, **compute_percentiles(1000 * np.diff(timestamps))})
            for clients, count in ((1, 200), (64, None), (16, 512)):
                bodies = [{"input": text} for text in part[:count]]
                rounds[f"{clients} clients"].append(uvloop.run(run_closed_loop(port, "/v1/decide", bodies, clients)))
    for name, results in rounds.items():
        show(name, **{key: np.median([result[key] for result in results]) for key in results[0]})


def peer(data, work):
    """`transformers serve` on the same base model. Its shortest prompt: two options, where ours chooses among 77."""
    questions = {"q": {"type": "choice", "criteria": {"card": None, "other": None}}}
    bodies = [{"model": MODEL, "state": text, "questions": questions} for text in read_shuffled_texts(data)]
    with started("transformers.cli.transformers", "serve", MODEL, "--dtype", "bfloat16") as (port, _):
        uvloop.run(run_closed_loop(port, "/v1/systemone", bodies[:16], 4))
        for clients, count in ((1, 40), (64, 320)):
            show(f"{clients} clients", **uvloop.run(run_closed_loop(port, "/v1/systemone", bodies[:count], clients)))


def mixed(data, work):
    """128-token requests at random times, 8 a second: alone, then beside a client that sends 2,048 without pause."""
    renderer = Decider.from_pretrained(work / "banking77").renderer
    rng = random.Random(0)
    (ids,) = renderer.encode([" ".join(read_shuffled_texts(data))])

    def sample_bodies(tokens, count):
        starts = rng.sample(range(len(ids) - tokens), count)
        return [{"input": "".join(renderer.decode(ids[start : start + tokens]))} for start in starts]

    async def send_short_requests(port, seconds):
        async def send_after_delay(delay, body):
            await asyncio.sleep(delay)
            client = await Client.connect(port)
            latency = await client.measure_latency("/v1/decide", body)
            client.transport.close()
            return latency

        return compute_percentiles(
            await asyncio.gather(
                *(send_after_delay(rng.uniform(0, seconds), x) for x in sample_bodies(128, 8 * seconds))
            )
        )

    async def run_trial(port):
        await run_closed_loop(port, "/v1/decide", sample_bodies(128, 60) + sample_bodies(2048, 2), 3)
        show("short, alone", **await send_short_requests(port, 25))
        client = await Client.connect(port)
        long_latencies = []
        long_bodies = sample_bodies(2048, 100)
        short_task = asyncio.ensure_future(send_short_requests(port, 25))
        while not short_task.done():
            long_latencies.append(await client.measure_latency("/v1/decide", long_bodies.pop()))
        show("short, mixed", **await short_task)
        show("long, mixed", requests=len(long_latencies), **compute_percentiles(long_latencies))

    with start_finetune_server(work) as (port, _):
        uvloop.run(run_trial(port))


def soak(data, work):
    """Sixteen clients with bad bodies, disconnects and cache clears. Each answer is checked against its own text's."""
    texts = read_shuffled_texts(data)
    rng = random.Random(0)
    status_counts = Counter()
    decisions = Decider.from_pretrained(work / "banking77", compile=True).decide_batch(texts)
    confident_examples = [
        (text, d.label) for text, d in zip(texts, decisions, strict=True) if d.probabilities[d.label] > 0.8
    ]
    invalid_bodies = [
        b"",
        b"{",
        b"[" * 9999,
        b'{"input": 1}',
        b"\xff\xfe",
        json.dumps({"input": "word " * 9000}).encode(),
    ]

    async def run_client(port, deadline):
        connection = await Client.connect(port)
        while time.monotonic() < deadline:
            chance = rng.random()
            rows = rng.sample(confident_examples, rng.choice([1, 1, 1, 5]))
            if chance < 0.02:
                long = " ".join(rng.sample(texts, rng.randrange(10, 150)))
                connection.post("/v1/decide", {"input": long, "stream": chance < 0.01})
                await asyncio.sleep(rng.random() / 5)
                connection.transport.abort()
                connection = await Client.connect(port)
                status = "left"
            elif chance < 0.12:
                status, _ = await connection.post(
                    *(("/clear_cache", b"") if chance < 0.025 else ("/v1/decide", rng.choice(invalid_bodies)))
                )
            else:
                status, body = await connection.post("/v1/decide", {"rows": [text for text, _ in rows]})
                labels = [decision["label"] for decision in json.loads(body).get("decisions", [])]
                status_counts["wrong"] += status == 200 and labels != [label for _, label in rows]
            status_counts[str(status)] += 1

    async def run_trial(port, process):
        clients = asyncio.gather(*(run_client(port, time.monotonic() + SOAK_SECONDS) for _ in range(16)))
        sizes = {}
        for minute in range(1, SOAK_SECONDS // 60 + 1):
            await asyncio.sleep(60)
            sizes[str(minute)] = psutil.Process(process.pid).memory_info().rss >> 20
        await clients
        show("answers", **status_counts)
        show("MB by minute", **sizes)

    with start_finetune_server(work) as (port, process):
        uvloop.run(run_trial(port, process))


if __name__ == "__main__":
    run_parts(__doc__, [load, peer, mixed, soak])
