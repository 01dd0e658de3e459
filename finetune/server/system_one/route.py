"""The request handler."""

from typing import Any

from starlette.responses import Response

from finetune.data.rows import parse_requests
from finetune.server.errors import build_json_response
from finetune.server.responses import check_response_size, estimate_probabilities_bytes
from finetune.server.service import RequestContext, select_model
from finetune.server.states import convert_state
from finetune.server.system_one.answers import build_answer
from finetune.server.system_one.request import SystemOneRequest
from finetune.text.tokenization import Prompt


async def handle_system_one(context: RequestContext, body: SystemOneRequest) -> Response:
    """Answer System One questions. Each is matched to a trained question by its wording and options."""
    model_name, decider = select_model(context.service.deciders, body.model)
    matcher = context.service.question_matchers[model_name]
    matches = await context.run_cpu_work(lambda: matcher.match_questions(body.questions))
    answer_bytes = await context.run_cpu_work(
        lambda: max(estimate_probabilities_bytes(match.labels) for match in matches.values())
    )
    check_response_size(len(matches), answer_bytes, "questions")
    context.reserve_response(len(matches) * answer_bytes)
    # A protocol's questions share one prompt. Only a checkpoint that reads several instructions needs more.
    instructions = list(dict.fromkeys(match.instruction for match in matches.values()))

    def render_prompts() -> list[Prompt]:
        state_rows = parse_requests([convert_state(body.state, decider.checkpoint)])
        return [decider.renderer.render(parse_requests(state_rows, instruction))[0] for instruction in instructions]

    prompts = await context.run_cpu_work(render_prompts)
    decisions = dict(zip(instructions, await context.decide_prompts(model_name, prompts), strict=True))

    def build_response() -> Response:
        answers = {
            name: build_answer(name, match, decisions[match.instruction].answers[match.trained_name])
            for name, match in matches.items()
        }
        usage = {"input_tokens": sum(map(len, prompts)), "output_tokens": 0}
        content: dict[str, Any] = {"model": model_name, "usage": usage, "answers": answers}
        if any(prompt.truncated for prompt in prompts):
            content["x_truncated"] = True
        return build_json_response(content)

    return await context.run_cpu_work(build_response)
