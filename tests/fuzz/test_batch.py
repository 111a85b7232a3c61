"""Each row of a damaged batch file gets one outcome. A damaged output resumes, or is refused."""

import asyncio
import contextlib
import json

import msgspec

from hotloop import ConfigError
from hotloop.client.batch.files import BatchFiles
from hotloop.client.batch.rows import ROUTES
from hotloop.client.batch.runner import Runner
from tests.fuzz import bodies
from tests.fuzz.mutator import BEYOND_MESSAGEPACK, Mutator

VALID = [(path, body) for path, body in bodies.TEXT[:5] + bodies.EMBEDDER[:1]]
LAST = {"custom_id": "last", "url": bodies.COMPLETIONS, "body": {"prompt": "a", "max_tokens": 1}}
ENCODINGS = ["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]


async def run_batch(service, source, output):
    """The number of rows, and the outcomes."""
    with contextlib.ExitStack() as stack:
        files = BatchFiles(stack, str(source), str(output), service.catalog.names)
        files.begin()
        await Runner(service, 4, files.write).run(files.pending())
    return files.total, [json.loads(line) for line in output.read_bytes().splitlines()]


def changed_file(mutator):
    """Its bytes, and whether its last row is sure to be whole."""
    rows = []
    for index, (path, body) in enumerate(mutator.rng.sample(VALID, 2)):
        row = {"custom_id": str(index), "method": "POST", "url": path, "body": body}
        varied = mutator.vary(body, msgspec.inspect.type_info(ROUTES[path]))
        rows.append(mutator.rng.choice([mutator.mutate(row)[0], row | {"body": varied}]))
    text = "\n".join(map(json.dumps, [*rows, LAST]))
    data = text.encode(mutator.rng.choice(ENCODINGS))
    if mutator.rng.random() < 0.5:
        return data, text.startswith("{")
    return mutator.damage(data, mutator.rng.choice([4, None, None])), False


def test_input_and_output_files(campaign, tmp_path, caplog):
    mutator = Mutator(campaign.seed, odd=BEYOND_MESSAGEPACK)
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    async def check(service, is_whole):
        total, outcomes = await run_batch(service, source, output)
        assert len({each["id"] for each in outcomes}) == len(outcomes) == total
        assert "internal_error" not in str(outcomes), caplog.text[-800:]
        assert not is_whole or any(x["custom_id"] == "last" and not x["error"] for x in outcomes)
        return outcomes

    async def run():
        async with bodies.served(bodies.text_model(tmp_path / "model")) as (service, _):
            for _ in range(campaign.size(12, 600)):
                data, is_whole = changed_file(mutator)
                source.write_bytes(data)
                output.write_bytes(b"")
                outcomes = []
                with campaign.trying(("input", data), ConfigError):
                    outcomes = await check(service, is_whole)
                if outcomes:
                    outcomes[-1], _ = mutator.mutate(outcomes[-1], ["model"])
                    data = "".join(f"{json.dumps(each)}\n" for each in outcomes).encode()
                    output.write_bytes(data := mutator.rng.choice([data, mutator.damage(data)]))
                    with campaign.trying(("output", data), ConfigError):
                        await check(service, False)

    asyncio.run(run())
    campaign.check()
