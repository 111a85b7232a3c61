"""Turns a Hub branch or tag into a commit, once, so that every file and rank has the same one."""

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from hotloop.protocol.args import EngineArgs, is_on_hub


def pin(args: EngineArgs) -> EngineArgs:
    drafts = args.speculative_config
    if drafts and drafts.checkpoint:
        drafts = replace(drafts, revision=_pinned(drafts.checkpoint, drafts.revision))
    revision = _pinned(args.model, args.revision)
    return dataclasses.replace(args, revision=revision, speculative_config=drafts)


def commit_of(name: str, revision: str | None) -> str | None:
    """The commit that serves the config, or offline the cached one.

    A mirror may name another commit in a model's description, and be unable to list its files.
    """
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except Exception:  # loading meets the same fault, and explains it
        return revision


def _pinned(name: str, revision: str | None) -> str | None:
    return commit_of(name, revision) if is_on_hub(name) else revision
