"""Two replicas of a checkpoint on Ray Serve, each batching the requests that reach it.

pip install "ray[serve]" && python examples/ray_serve.py out/demo
"""

import os
import sys

import ray
from ray import serve

from finetune import Decider, InputError


@serve.deployment(num_replicas=2, max_ongoing_requests=64, ray_actor_options={"num_cpus": 1})
class Decisions:
    def __init__(self, model_path):
        self.decider = Decider.from_pretrained(model_path)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
    async def decide(self, texts):
        try:
            return self.decider.decide_batch(texts)
        except InputError:  # one invalid request must not fail the others in its batch
            return [self.decide_or_return_error(text) for text in texts]

    def decide_or_return_error(self, text):
        try:
            return self.decider.decide(text)
        except InputError as error:
            return error

    async def __call__(self, text):
        result = await self.decide(text)
        if isinstance(result, InputError):
            raise result
        return result.label, serve.get_replica_context().replica_id.unique_id


if __name__ == "__main__":
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")  # on a cluster: ray.init("auto")
    handle = serve.run(Decisions.bind(os.path.abspath(sys.argv[1])), route_prefix=None)
    responses = [handle.remote(f"Where is order {number}?") for number in range(40)]
    labels, replica_ids = zip(*(response.result() for response in responses), strict=True)
    print(f"{len(labels)} decisions from {len(set(replica_ids))} replicas, such as {labels[0]}")
