"""What an attaching client needs to handle text exactly as the engine's own client would."""

import dataclasses
import os
import tempfile
from pathlib import Path

from hotloop.client.text.chat import read_template
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError, InvalidRequestError, ProtocolError
from hotloop.protocol.supervision import Welcome

_FILES = (
    *("config.json", "tokenizer*.json", "vocab.*", "merges.txt", "*.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    "additional_chat_templates/*.jinja",
)


def introduce(args: EngineArgs) -> tuple[EngineArgs, dict[str, bytes]]:
    """The arguments and tokenizer files of a `Welcome`.

    A folder's files are read now and sent, since a client may run elsewhere, or after they change.
    """
    if media := args.allowed_local_media_path:  # a client has another working directory
        absolute = os.path.realpath(os.path.expanduser(media))
        args = dataclasses.replace(args, allowed_local_media_path=absolute)
    if args.skip_tokenizer_init:
        return args, {}
    try:
        template = None if args.chat_template is None else read_template(args.chat_template)
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None
    args = dataclasses.replace(args, chat_template=template)
    if not (folder := Path(args.tokenizer or args.model).expanduser().absolute()).is_dir():
        return args, {}
    paths = [path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()]
    try:
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    if files.keys() <= {"config.json"} or args.trust_remote_code:  # code is never sent
        files = {}
    return dataclasses.replace(args, tokenizer=str(folder)), files


def load_tokenizer(welcome: Welcome, trust_remote_code: bool) -> Tokenizer | None:
    if welcome.args.skip_tokenizer_init:
        return None
    trusted = trust_remote_code and welcome.args.trust_remote_code
    args = dataclasses.replace(welcome.args, chat_template=None, trust_remote_code=trusted)
    with tempfile.TemporaryDirectory(prefix="hotloop-") as folder:
        for name, content in welcome.tokenizer_files.items():
            if os.path.isabs(name) or ".." in Path(name).parts:
                raise ProtocolError(f"the engine sent a tokenizer file named {name!r}")
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
            args.tokenizer = folder
        tokenizer = Tokenizer.load(args)
    tokenizer.pretrained.name_or_path = welcome.args.tokenizer or welcome.args.model
    if welcome.args.chat_template is not None:
        tokenizer.pretrained.chat_template = welcome.args.chat_template
    return tokenizer
