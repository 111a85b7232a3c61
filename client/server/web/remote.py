"""An engine that is already running, as a frontend attaches to it."""

from dataclasses import dataclass, field

from hotloop.client.server.engine import ServedEngine
from hotloop.protocol.errors import ConfigError


@dataclass(frozen=True)
class Remote:
    address: str
    key: str | None = field(default=None, repr=False)
    trust_remote_code: bool = False
    chat_template: str | None = None
    """Jinja text, in place of the engine's own template."""

    def attach(self) -> ServedEngine:
        engine = ServedEngine.connect(
            self.address, key=self.key, trust_remote_code=self.trust_remote_code
        )
        if self.chat_template is not None:
            if engine.tokenizer is None:
                engine.shutdown()
                raise ConfigError("--chat-template needs an engine that has a tokenizer")
            engine.tokenizer.pretrained.chat_template = self.chat_template
        return engine
