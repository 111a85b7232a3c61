"""Checks `kv_transfer_config` and `kv_offloading_size`, before any model is loaded."""

import math
import os

import msgspec

from hotloop.protocol import pair
from hotloop.protocol.address import check_address
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.transfer import OFFLOAD, PAIR, KVTransferConfig

_TIMEOUT = 10.0


def resolve_connectors(args: EngineArgs) -> tuple[KVTransferConfig | None, int]:
    """The connector other than offloading, and the bytes of host memory to offload to."""
    config, size = args.kv_transfer_config, math.ceil((args.kv_offloading_size or 0) * 2**30)
    if not (config or size):
        return None, 0
    if not args.enable_prefix_caching:
        name = "kv_transfer_config" if config else "kv_offloading_size"
        raise ConfigError(f"{name} needs enable_prefix_caching=True: blocks move by their keys")
    if config and config.is_offload:
        size = _offload_bytes(config, size)
        config = None
    elif config:
        _check_shared(config, args)
    if args.backend != "ray":  # or else the ranks may be on other machines
        _check_host_memory(size, args.data_parallel_size)
    return config, size


def timeout_of(config: KVTransferConfig) -> float:
    """The seconds after which a load or a save is given up."""
    given = config.kv_connector_extra_config.get("timeout", _TIMEOUT)
    try:
        return msgspec.convert(given, pair.Seconds)
    except msgspec.ValidationError as error:
        raise ConfigError(f"kv_connector_extra_config: timeout={given!r}: {error}") from None


def _check_host_memory(size: int, replicas: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size * replicas > memory:
        each = f" for each of {replicas} replicas" if replicas > 1 else ""
        raise ConfigError(
            f"kv_offloading_size is {size / 2**30:g} GiB{each}, "
            f"but this machine has {memory / 2**30:.1f} GiB of memory"
        )


def _offload_bytes(config: KVTransferConfig, size: int) -> int:
    extra = config.kv_connector_extra_config
    if config.kv_role != "kv_both":
        raise ConfigError(f"{OFFLOAD} needs kv_role='kv_both', got {config.kv_role!r}")
    given = extra.get("cpu_bytes_to_use", size)
    is_size = type(given) in (int, float) and 1 <= given < 2**62
    if extra.keys() - {"cpu_bytes_to_use"} or (extra and size) or not is_size:
        raise ConfigError(
            f"{OFFLOAD} takes one option, its size: give either kv_offloading_size, or "
            f"cpu_bytes_to_use alone in kv_connector_extra_config; got {extra}"
        )
    return int(given)


def _check_shared(config: KVTransferConfig, args: EngineArgs) -> None:
    """For a connector through which blocks reach other engines."""
    if config.is_pair:
        _check_pair(config, args)
    elif config.kv_connector_module_path is None:
        raise ConfigError(
            f"kv_connector={config.kv_connector!r} is not built in: use {PAIR} for prefill and "
            f"decode engines, {OFFLOAD}, or a class of your own with kv_connector_module_path"
        )
    timeout_of(config)


def _check_pair(config: KVTransferConfig, args: EngineArgs) -> None:
    if config.kv_role == "kv_both":
        raise ConfigError(f"{PAIR} needs kv_role 'kv_producer' (prefill) or 'kv_consumer' (decode)")
    settings = pair.settings_of(config)
    key, ranks = settings.key(), args.tensor_parallel_size * args.pipeline_parallel_size
    for address in settings.addresses:
        if address.startswith("tcp://") and key is None:
            raise ConfigError(f"{address} needs a key_file in kv_connector_extra_config")
        check_address(address, key)
        check_address(pair.rank_address(address, ranks - 1), key)
        if address.startswith("tcp://") and not int(address.rpartition(":")[2]):
            raise ConfigError(f"{address} needs a port other than 0, which the other engine knows")
    if config.kv_role == "kv_consumer":
        return
    if not args.multiprocess or args.distributed_executor_backend == "external_launcher":
        raise ConfigError(
            "a prefill engine needs a process of its own, to hear from decode engines: "
            "use multiprocess=True, and a backend other than external_launcher"
        )
    if len(settings.addresses) != args.data_parallel_size:
        raise ConfigError(
            f"a prefill engine needs one address for each of its {args.data_parallel_size} "
            f"replicas, got {settings.address!r}"
        )
