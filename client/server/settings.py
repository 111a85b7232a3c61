"""The server's own settings, checked before any model is loaded."""

import math
import os
import re
import ssl
from dataclasses import dataclass
from typing import Any

import msgspec

from hotloop.client.telemetry.metrics import PREFIX
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.params import SamplingParams

_OVERRIDES = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_ORIGIN = re.compile(r"\*|null|(?!http:.*:80$|https:.*:443$)[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


class LoRAModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An adapter that is served under a name."""

    name: str
    path: str
    base_model_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is the flag of the same name."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: list[str] | None = None
    admin_key: list[str] | None = None
    admin_folder: str | None = None
    served_model_name: list[str] | None = None
    lora_modules: list[LoRAModule] | None = None
    api_server_count: int = 1
    max_num_queued_reqs: int = 4096
    health_timeout: float = 5.0
    shutdown_timeout: float = 60.0
    metrics_prefix: str = PREFIX
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] | None = None
    allowed_origins: list[str] | None = None
    allowed_methods: list[str] | None = None
    allowed_headers: list[str] | None = None
    allow_credentials: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0

    def __post_init__(self) -> None:
        _need(0 <= self.port < 2**16, f"--port must be from 0 to 65535, got {self.port}")
        # An unset shell variable must not open the server to everyone.
        _need(bool(self.host), "--host is empty; pass 0.0.0.0 to listen on every address")
        _need(all(key.strip() for key in self.api_key or ()), "--api-key is empty")
        _need(all(self.served_model_name or ()), "--served-model-name is empty")
        _need(0 < self.api_server_count <= 256, "--api-server-count must be from 1 to 256")
        _need(self.max_num_queued_reqs > 0, "--max-num-queued-reqs must be at least 1")
        _need(0 < self.health_timeout < math.inf, "--health-timeout must be finite and above 0")
        _need(0 <= self.shutdown_timeout < math.inf, "--shutdown-timeout must be finite, from 0")
        _need(
            bool(re.fullmatch(r"([a-zA-Z_:][a-zA-Z0-9_:]*)?", self.metrics_prefix)),
            f"--metrics-prefix must be letters, digits, _ and :, got {self.metrics_prefix!r}",
        )
        names = [module.name for module in self.lora_modules or ()]
        for name in names:
            _need(names.count(name) == 1, f"--lora-modules has two adapters named {name!r}")
        self._check_admin()
        self._check_cors()
        self._check_overrides()
        self._check_tls()

    def check_engine(self, args: EngineArgs) -> None:
        _need(not self.lora_modules or args.enable_lora, "--lora-modules needs --enable-lora")
        _need(
            args.io_processor_plugin is None,
            "--io-processor-plugin is for the library; no route uses it",
        )

    def _check_admin(self) -> None:
        keys = {key.strip() for key in self.admin_key or ()}
        _need(all(keys), "--admin-key is empty")
        shared = keys & {key.strip() for key in self.api_key or ()}
        _need(not shared, "--admin-key must differ from every --api-key")
        if (folder := self.admin_folder) is not None:
            _need(bool(keys), "--admin-folder needs --admin-key")
            _need(os.path.isdir(folder), f"--admin-folder must be a folder, got {folder!r}")

    def _check_cors(self) -> None:
        """A browser's words are compared exactly, so any other spelling would allow nothing."""
        others = (self.allowed_methods, self.allowed_headers, self.allow_credentials or None)
        _need(
            bool(self.allowed_origins) or all(value is None for value in others),
            "--allowed-methods, --allowed-headers and --allow-credentials need --allowed-origins",
        )
        for origin in self.allowed_origins or ():
            _need(
                bool(_ORIGIN.fullmatch(origin)),
                f"--allowed-origins takes * or SCHEME://HOST[:PORT], in lower case and with no "
                f"path, wildcard or default port, not {origin!r}",
            )
        for method in self.allowed_methods or ():
            _need(method == method.upper(), f"--allowed-methods are in upper case, not {method!r}")

    def _check_overrides(self) -> None:
        flag, given = "--override-generation-config", self.override_generation_config or {}
        for name in given:
            _need(name in _OVERRIDES, f"{flag} takes {', '.join(_OVERRIDES)}, not {name!r}")
        try:
            SamplingParams(**given)
        except InvalidRequestError as error:
            raise ConfigError(f"{flag}: {error}") from None

    def _check_tls(self) -> None:
        if self.ssl_certfile is None:
            given = (self.ssl_keyfile, self.ssl_ca_certs, self.ssl_cert_reqs or None)
            _need(all(value is None for value in given), "the --ssl flags need --ssl-certfile")
            return
        _need(
            bool(self.ssl_ca_certs) == bool(self.ssl_cert_reqs),
            "checking client certificates needs both --ssl-ca-certs and --ssl-cert-reqs 1 or 2",
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
            if self.ssl_ca_certs:
                context.load_verify_locations(self.ssl_ca_certs)
        except OSError as error:
            files = [self.ssl_certfile, self.ssl_keyfile, self.ssl_ca_certs]
            named = ", ".join(repr(file) for file in files if file is not None)
            raise ConfigError(f"cannot load the TLS files {named}: {error}") from None


def _need(condition: bool, problem: str) -> None:
    if not condition:
        raise ConfigError(problem)
