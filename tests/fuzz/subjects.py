"""Valid checkpoints of every kind, each with the files to change and a way to use it."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from hotloop import LLM, SamplingParams
from hotloop.protocol.codec import Encoder
from hotloop.worker.models import FAMILIES
from tests.client.support import sentencepiece_tokenizer
from tests.drafters import layouts
from tests.fallback import support as fallback
from tests.images import support as images
from tests.pooling import support as pooling
from tests.speech import support as speech
from tests.support import checkpoints
from tests.support.structured import held_to, save_tokenizer
from tests.windows import support as windows

SMALL = {"device": "cpu", "multiprocess": False, "max_num_seqs": 2, "max_model_len": 48}
SMALL |= {"num_gpu_blocks_override": 64, "disable_log_stats": True}
TWO = SamplingParams(max_tokens=2, seed=0, logprobs=1)
CONFIG, GENERATION, WEIGHTS = "config.json", "generation_config.json", "model.safetensors"
TOKENIZER = ["tokenizer_config.json", "tokenizer.json"]


def generate(llm):
    llm.generate([[5, 6, 7]], TWO, use_tqdm=False)


def chat(llm):
    llm.chat([{"role": "user", "content": "hello é"}], TWO, use_tqdm=False)


def look(llm):
    content = [{"type": "image_pil", "image_pil": images.picture(20, 12)}]
    llm.chat([{"role": "user", "content": content}], TWO, use_tqdm=False)


def listen(llm):
    llm.generate(speech.heard(speech.HEADER[:3], speech.sound(0)), TWO, use_tqdm=False)


def pool(llm):
    for task in llm.config.model.tasks:
        if task != "score":
            llm.encode(["a b", [5, 6]], pooling_task=task, use_tqdm=False)


class Subject(NamedTuple):
    folder: Path
    files: list[str]
    use: Callable = generate
    arguments: dict = {"skip_tokenizer_init": True}  # noqa: RUF012

    def run(self):
        with LLM(**{"model": str(self.folder)} | SMALL | self.arguments) as llm:
            Encoder().encode(llm.config)  # as a core in another process has to
            self.use(llm)

    def read(self, file):
        """Of a safetensors file, its header."""
        data = (self.folder / file).read_bytes()
        return json.loads(data[8 : _body_of(data)] if file.endswith(".safetensors") else data)

    def encode(self, file, content):
        data, old = json.dumps(content).encode(), (self.folder / file).read_bytes()
        if file.endswith(".safetensors"):
            return len(data).to_bytes(8, "little") + data + old[_body_of(old) :]
        return data

    @contextlib.contextmanager
    def holding(self, file, data):
        """The file is replaced, never written over, since an engine may still have it mapped."""
        path = self.folder / file
        kept = path.rename(path.with_name("kept"))
        path.write_bytes(data)
        try:
            yield
        finally:
            kept.replace(path)


def _body_of(data):
    return 8 + int.from_bytes(data[:8], "little")


def keys_of(content):
    """What a file of this family might also say."""
    family = FAMILIES.get(content.get("model_type")) if isinstance(content, dict) else None
    usual = ["quantization_config", "rope_scaling", "num_labels", "id2label", "eos_token_id"]
    return [*usual, "auto_map", "type", "factor", *(family.config_keys if family else ())]


def decoder(folder, save, family, **arguments):
    save(folder, family)
    return Subject(folder, [CONFIG], generate, {"skip_tokenizer_init": True} | arguments)


def with_tokenizer(folder, kind):
    checkpoints.save_tiny(folder)
    settings = {"eos_token_id": [2], "top_k": 5, "temperature": 0.5, "max_new_tokens": 3}
    (folder / GENERATION).write_text(json.dumps(settings))
    if kind == "sentencepiece":
        sentencepiece_tokenizer().save_pretrained(folder, save_jinja_files=False)
        return Subject(folder, [*TOKENIZER, GENERATION], chat, {})
    save_tokenizer(folder)
    digits = held_to({"regex": "[0-9]+"}, max_tokens=2)
    return Subject(folder, TOKENIZER, lambda llm: llm.generate("é", digits, use_tqdm=False), {})


def sharded(folder):
    checkpoints.tiny_model().save_pretrained(folder, max_shard_size="300KB")
    first = min(folder.glob("*.safetensors")).name
    return Subject(folder, [f"{WEIGHTS}.index.json", first])


def quantized(folder):
    checkpoints.save_tiny(folder)
    tensors = load_file(folder / WEIGHTS)
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.ones(len(tensors[name]), 1)
    save_file(tensors, folder / WEIGHTS)
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8}}}
    config = json.loads((folder / CONFIG).read_text())
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    (folder / CONFIG).write_text(json.dumps(config))
    return Subject(folder, [CONFIG, WEIGHTS])


def exported(folder, make, kind="sharded_state"):
    source = make(folder / "source")
    with LLM(str(source.folder), **SMALL | source.arguments) as llm:
        if kind == "tensorizer":
            llm.save_tensorized_model({"tensorizer_dir": folder / "saved"})
        else:
            llm.save_sharded_state(folder / "saved")
    files = sorted(path.name for path in (folder / "saved").glob("hotloop-*.json"))
    return source._replace(folder=folder / "saved", files=files)


def pooler(folder, family, head=""):
    pooling.save(folder, family, head, **({"num_labels": 3} if head else {}))
    save_tokenizer(folder)
    config = json.loads((folder / CONFIG).read_text())
    unsaid = dict.fromkeys(("num_labels", "problem_type", "matryoshka_dimensions"))
    (folder / CONFIG).write_text(json.dumps(unsaid | config))
    return Subject(folder, [CONFIG], pool, {"tokenizer": str(folder)})


def sentence_transformer(folder):
    subject = pooler(folder, "bert")
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query", "truncate_dim": 8}
    pooling.write_modules(
        folder,
        {"pooling_mode": "mean", "include_prompt": False},
        ("Dense", {"out_features": 10, "bias": False, "activation_function": "torch.nn.Tanh"}),
        ("Normalize", {}),
        sentence_bert_config={"max_seq_length": 24, "do_lower_case": True},
        config_sentence_transformers=prompts,
    )
    save_file({"linear.weight": torch.ones(10, 64)}, folder / "2_Dense" / WEIGHTS)
    files = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
    return subject._replace(files=[*files, f"1_Pooling/{CONFIG}", f"2_Dense/{CONFIG}"])


def seeing(folder, family):
    folder.mkdir(exist_ok=True)
    images.save_tiny(folder, family)
    files = [CONFIG, "preprocessor_config.json", "chat_template.json"]
    return Subject(folder, files, look, {"max_model_len": 400})


def whisper(folder):
    speech.save_whisper(folder)
    (folder / "preprocessor_config.json").write_text('{"feature_size": 80, "n_fft": 400}')
    return Subject(folder, [CONFIG, GENERATION, "preprocessor_config.json"], listen)


def drafted(folder, layout):
    arguments = layouts.make(layout).save(folder) | {"skip_tokenizer_init": True}
    drafter = folder / "drafter"
    changed = drafter if drafter.exists() else folder / "target"
    return Subject(changed, [CONFIG], generate, arguments)


def adapter(folder):
    """For the tiny Llama, as PEFT saves it. Returns the folder's path."""
    folder.mkdir()
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "r": 2}
    config |= {"lora_alpha": 4, "target_modules": ["q_proj"], "layers_to_transform": [0]}
    config |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 1}, "use_rslora": True}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    at = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {f"{at}.lora_A.weight": (2, 64), f"{at}.lora_B.weight": (64, 2)}
    tensors = {name: torch.full(shape, 0.1) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


_LLAMA = partial(decoder, save=checkpoints.save_tiny, family="llama")
_PLAIN = "llama llama-linear llama-llama3 llama-yarn-tuned llama-yarn-mscale granite gpt2 "
_PLAIN += "mixtral qwen3-moe granite-moe"
_WINDOWED = "mistral qwen2 qwen3 gemma2 gemma3 phi4-mini"
_DRAFTERS = [*layouts.METHODS, "eagle3-speculators", "medusa-vllm"]
SUBJECTS = {
    **{x: partial(decoder, save=checkpoints.save_tiny, family=x) for x in _PLAIN.split()},
    **{x: partial(decoder, save=windows.save, family=x) for x in _WINDOWED.split()},
    "fallback": partial(decoder, save=fallback.save, family="olmo2"),
    "dummy": partial(_LLAMA, load_format="dummy"),
    "sentencepiece": partial(with_tokenizer, kind="sentencepiece"),
    "byte-level": partial(with_tokenizer, kind="byte-level"),
    "sharded": sharded,
    "fp8": quantized,
    "exported": partial(exported, make=_LLAMA),
    "exported-tensorizer": partial(exported, make=_LLAMA, kind="tensorizer"),
    "exported-pooler": partial(exported, make=sentence_transformer),
    "bert": partial(pooler, family="bert", head="SequenceClassification"),
    "roberta": partial(pooler, family="roberta", head="TokenClassification"),
    "xlm-roberta": partial(pooler, family="xlm-roberta"),
    "qwen3-classifier": partial(pooler, family="qwen3", head="SequenceClassification"),
    "sentence-transformer": sentence_transformer,
    **{family: partial(seeing, family=family) for family in images.FAMILIES},
    "whisper": whisper,
    **{f"drafter-{name}": partial(drafted, layout=name) for name in _DRAFTERS},
}
