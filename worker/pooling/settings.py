"""Decides whether a checkpoint generates or pools, and if it pools, how and for which tasks."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import ModelInfo
from hotloop.protocol.errors import CheckpointError, ConfigError
from hotloop.protocol.pooling import Activation, Dense, PoolerConfig, PoolingInfo
from hotloop.protocol.tasks import Task
from hotloop.worker.models import bert
from hotloop.worker.models.base import Shape, Size, parse
from hotloop.worker.pooling import modules, transformer_module

_SAVED = "hotloop-pooling.json"
FILES = (*modules.FILES, *transformer_module.FILES, _SAVED, "tokenizer_config.json")
"""What `describe` reads beside config.json."""

_ONLY_FOR_GENERATION = ("speculative_config", "logits_processors")
_FUNCTIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "regression": "identity",
    "multi_label_classification": "sigmoid",
    "single_label_classification": "softmax",
}

Kind = Literal["embedder", "sequence", "token"]


class _Library(msgspec.Struct):
    activation_fn: str | None = None


class _Settings(msgspec.Struct):
    """What config.json says about pooling."""

    id2label: dict[str, str] | None = None
    num_labels: Annotated[int, msgspec.Meta(ge=1, le=2**20)] | None = None
    problem_type: str | None = None
    sentence_transformers: _Library | None = None
    sbert_ce_default_activation_function: str | None = None
    token_classification_bias: bool = True
    is_matryoshka: bool | None = None
    matryoshka_dimensions: tuple[Size, ...] | None = None
    is_causal: bool = True
    use_bidirectional_attention: Any = None


CONFIG_KEYS = _Settings.__struct_fields__


class _Saved(msgspec.Struct):
    """Takes the place of the sentence-transformers files in a checkpoint that we wrote."""

    version: Literal[1]
    pooling: PoolingInfo
    tasks: tuple[Task, ...]


def describe(
    args: EngineArgs, folder: Path, hf_config: dict[str, Any], shape: Shape
) -> tuple[PoolingInfo | None, tuple[Task, ...]]:
    """None for a model that generates."""
    if (kind := _kind(args, folder, hf_config, shape.tied)) is None:
        return None, ("generate",)
    for name in _ONLY_FOR_GENERATION:
        if getattr(args, name):
            raise ConfigError(f"{name} cannot be honoured: {args.model} pools, and draws no tokens")
    given, width = args.pooler_config or PoolerConfig(), shape.hidden_size
    is_encoder = hf_config["model_type"] in bert.FAMILIES
    token_types = parse(hf_config, bert.Settings).type_vocab_size if is_encoder else 1
    if (folder / _SAVED).exists():
        saved = modules.read(folder / _SAVED, _Saved)
        if args.convert == ("embed" if saved.pooling.labels else "classify"):
            raise ConfigError(f"convert={args.convert!r} cannot change what {_SAVED} describes")
        _check_saved(saved.pooling, width, not is_encoder, token_types)
        return _overridden(saved.pooling, saved.tasks, given)

    settings = parse(hf_config, _Settings)
    if not is_encoder and settings.use_bidirectional_attention:
        raise CheckpointError(
            "config.json: a decoder with bidirectional attention is not supported"
        )
    prompts = modules.read_prompts(folder)
    info = PoolingInfo(
        mode="CLS" if is_encoder else "LAST",
        width=width,
        causal=not is_encoder,
        token_types=token_types,
        prompts={name: prompt or "" for name, prompt in prompts.prompts.items()},
        default_prompt_name=prompts.default_prompt_name,
        **transformer_module.read_text(folder),
    )
    stack = modules.read_modules(folder, bool(given.pooling_type or given.seq_pooling_type))
    tasks: tuple[Task, ...] = ("embed", "token_embed", "score")
    if kind == "embedder":
        allowed = () if settings.is_matryoshka is False else settings.matryoshka_dimensions
        info = replace(info, dimensions=prompts.truncate_dim, allowed_dimensions=allowed, **stack)
    else:
        labels = _labels(settings)
        head = _classifier(kind, hf_config["model_type"], settings, width, len(labels))
        activation = _activation(prompts.activation_fn, settings, len(labels))
        info = replace(info, head=head, labels=labels, activation=activation)
        tasks = ("classify", "score") if len(labels) == 1 else ("classify",)
        tasks = () if kind == "token" else tasks
        tasks += ("token_classify",) if kind == "token" or info.causal else ()
    info = replace(info, width=info.head[-1].outputs if info.head else width)
    return _overridden(info, tasks, given)


def weight_files(info: PoolingInfo | None) -> list[str]:
    """Those beside the model's own."""
    return [f"{x.folder}/model.safetensors" for x in (info.head if info else ()) if x.folder]


def json_files(model: ModelInfo) -> dict[str, bytes]:
    """What a saved model needs so that it pools as this one does."""
    if (info := model.pooling) is None:
        return {}
    info = replace(info, head=tuple(replace(dense, folder=None) for dense in info.head))
    return {_SAVED: msgspec.json.encode(_Saved(1, info, model.tasks)) + b"\n"}


def _check_saved(info: PoolingInfo, hidden: int, causal: bool, token_types: int) -> None:
    width = info.head[-1].outputs if info.head else hidden
    for name, value in {"width": width, "causal": causal, "token_types": token_types}.items():
        if (saved := getattr(info, name)) != value:
            raise CheckpointError(f"{_SAVED}: {name} is {saved}, but the model's is {value}")


def _kind(args: EngineArgs, folder: Path, hf_config: dict[str, Any], is_tied: bool) -> Kind | None:
    names = " ".join(map(str, hf_config.get("architectures") or ()))
    own: Kind = "sequence" if "ForSequenceClassification" in names else "embedder"
    own = "token" if "ForTokenClassification" in names else own
    cannot_generate = own != "embedder" or hf_config["model_type"] in bert.FAMILIES
    if args.runner == "generate" and cannot_generate:
        raise ConfigError(
            f"runner='generate' cannot be honoured: {args.model} is a "
            f"{names or hf_config['model_type']}, which generates no text; use runner='pooling'"
        )
    converts = args.convert in ("embed", "classify")
    is_marked = any((folder / name).exists() for name in (modules.MODULES, _SAVED))
    # A base model has no output head, unless its embedding doubles as one.
    is_headless = names.endswith("Model") and not (names.endswith("LMHeadModel") or is_tied)
    pools = cannot_generate or is_marked or converts or is_headless
    if args.runner == "generate" or (args.runner == "auto" and not pools):
        if converts or args.pooler_config:
            asked = f"convert={args.convert!r}" if converts else "pooler_config"
            raise ConfigError(f"{asked} needs runner='pooling', but {args.model} would generate")
        return None
    if args.convert == "none" and "ForCausalLM" in names and not is_marked:
        raise ConfigError(f"runner='pooling' needs convert='embed' for a {names}, not 'none'")
    if args.convert == "classify" and own == "embedder":
        raise ConfigError(
            f"convert='classify' needs a checkpoint with a classifier's weights, whose "
            f"architecture ends in ForSequenceClassification; {args.model} is a {names}"
        )
    return "embedder" if args.convert == "embed" else own


def _labels(settings: _Settings) -> tuple[str, ...]:
    names = settings.id2label or {}
    count = settings.num_labels or len(names) or 2
    return tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))


def _classifier(
    kind: Kind, model_type: str, settings: _Settings, width: int, labels: int
) -> tuple[Dense, ...]:
    """The products as transformers names them."""
    if family := bert.FAMILIES.get(model_type):
        inner, last = family.sequence_head
        if kind == "sequence":
            return Dense(inner, width, tanh=True), Dense(last, labels)
    elif kind == "sequence" or model_type != "gpt2":
        return (Dense("score", labels, kind == "token" and settings.token_classification_bias),)
    return (Dense("classifier", labels),)


def _activation(named: str | None, settings: _Settings, labels: int) -> Activation:
    named = (
        named
        or (settings.sentence_transformers or _Library()).activation_fn
        or settings.sbert_ce_default_activation_function
        or settings.problem_type
        or ("Sigmoid" if labels == 1 else "Softmax")
    )
    if (activation := _FUNCTIONS.get(named.rpartition(".")[2])) is None:
        raise CheckpointError(f"the activation {named!r} is not one of {', '.join(_FUNCTIONS)}")
    return "sigmoid" if (activation, labels) == ("softmax", 1) else activation


def _overridden(
    info: PoolingInfo, tasks: tuple[Task, ...], given: PoolerConfig
) -> tuple[PoolingInfo, tuple[Task, ...]]:
    for name in ("dimensions", "normalize") if info.labels else ():
        if getattr(given, name) is not None:
            raise ConfigError(f"pooler_config: {name} is for embeddings, and this is a classifier")
    for one, other in (("pooling_type", "seq_pooling_type"), ("use_activation", "normalize")):
        if len({getattr(given, one), getattr(given, other)} - {None}) > 1:
            raise ConfigError(f"pooler_config: {one} contradicts {other}; give one of them")
    if given.dimensions and (problem := info.refuse_dimensions(given.dimensions)):
        raise ConfigError(f"pooler_config: dimensions {problem}")
    mode = given.pooling_type or given.seq_pooling_type
    per_token = tuple(task for task in tasks if task.startswith("token_"))
    if "ALL" in (mode, given.tok_pooling_type) and not per_token:
        raise ConfigError("pooler_config: ALL cannot be honoured, since this head reads one vector")
    if mode not in (None, "ALL") and tasks == per_token:
        raise ConfigError(f"pooler_config: {mode} cannot be honoured by a per-token model")
    choices = (given.use_activation, given.normalize, info.use_activation)
    info = replace(
        info,
        mode=info.mode if mode in (None, "ALL") else mode,
        use_activation=next(choice for choice in choices if choice is not None),
        dimensions=given.dimensions or info.dimensions,
    )
    return info, per_token if mode == "ALL" else tasks
