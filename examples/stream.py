"""Print a reply as it is generated."""

import uvloop

from hotloop import AsyncLLM, EngineArgs, RequestOutputKind, SamplingParams


async def main(engine: AsyncLLM) -> None:
    prompt = engine.render_chat([{"role": "user", "content": "Why is the sky blue?"}])
    params = SamplingParams(temperature=0.3, max_tokens=48, output_kind=RequestOutputKind.DELTA)
    count = 0
    async for output in engine.generate(prompt, params, request_id="sky"):
        print(output.outputs[0].text, end="", flush=True)
        count += len(output.outputs[0].token_ids)
    print(f"\n[{len(output.prompt_token_ids)} tokens in, {count} out]")


with AsyncLLM.from_engine_args(EngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct")) as engine:
    uvloop.run(main(engine))
