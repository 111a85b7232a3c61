"""One run of a batch: check the files, load the model if any row is left, and answer the rows."""

import contextlib
import gc
from dataclasses import replace

import uvloop

from hotloop.client.batch.files import BatchFiles
from hotloop.client.batch.outcomes import Outcome
from hotloop.client.batch.progress import Progress, report
from hotloop.client.batch.runner import Runner
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.service import Service
from hotloop.client.server.settings import Settings
from hotloop.protocol.args import EngineArgs

_ROWS_FOR_EACH_PLACE = 2
"""So that a row is already waiting whenever a sequence ends."""


def run_batch(
    args: EngineArgs,
    settings: Settings,
    input_path: str,
    output_path: str,
    overwrite: bool = False,
    retry_failed: bool = False,
) -> None:
    settings.check_engine(args)
    known = [*args.model_names, *(module.name for module in settings.lora_modules or ())]
    with contextlib.ExitStack() as stack:
        files = BatchFiles(stack, input_path, output_path, known, overwrite, retry_failed)
        if files.done:
            report(files, "resuming: ")
        if files.done == files.total:
            files.begin()
        else:
            with ServedEngine(args) as engine:
                gc.freeze()  # or every collection would walk the tokenizer
                stack.callback(gc.unfreeze)
                uvloop.run(_answer(engine, settings, files))
        files.sync()
        report(files, "finished: ")


async def _answer(engine: ServedEngine, settings: Settings, files: BatchFiles) -> None:
    window = _ROWS_FOR_EACH_PLACE * engine.config.max_num_seqs * engine.config.data_parallel_size
    room = max(settings.max_num_queued_reqs, window)
    service = Service(engine, replace(settings, max_num_queued_reqs=room))
    await service.catalog.start(settings.lora_modules or ())
    files.begin()  # only now, so that a model or adapter that fails to load costs no outcome
    with contextlib.closing(Progress(files)) as progress:

        def record(outcome: Outcome) -> None:
            files.write(outcome)
            progress.advance()

        await Runner(service, window, record).run(files.pending())
