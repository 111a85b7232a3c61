"""Tiny random models that read images, and what transformers makes of the same prompts."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from hotloop import LLM
from tests.engine.support import assert_logprobs, generate
from tests.support.checkpoints import DECODER, randomize
from tests.support.structured import save_tokenizer

IMAGE = "<image>"
FAMILIES = ("idefics3", "qwen2_5_vl")
_MARKS = [IMAGE, "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# Like SmolVLM's first one, it drops a content that is not a list.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}[<image>]{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ '\n' }}{% endfor %}assistant:"
)
_TEXT = DECODER | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}


def save_tiny(folder, family):
    tokenizer = Tokenizer.from_file(f"{save_tokenizer(folder)}/tokenizer.json")
    tokenizer.add_special_tokens(_MARKS)
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    tower = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
    if family == "idefics3":
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
        text = _TEXT | {"model_type": "llama"}
        sizes = {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 32}}
        processor = transformers.Idefics3ImageProcessorPil(**sizes)
    else:
        tower |= {"depth": 3, "num_heads": 2, "window_size": 16, "fullatt_block_indexes": [1]}
        tower["out_hidden_size"] = 64
        rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 3, 3]}
        text = _TEXT | {"rope_parameters": rope}
        processor = transformers.Qwen2VLImageProcessorPil(
            patch_size=4, size={"shortest_edge": 256, "longest_edge": 3000}
        )
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_id=tokenizer.token_to_id(IMAGE)
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model, 64).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def start(model, **arguments):
    return LLM(model, **{"device": "cpu", "multiprocess": False} | arguments)


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def prompt(text, *images):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}}


def mixed_prompts():
    """Images that are wide, tall and tiny, one of them twice, and a prompt without any."""
    wide, tall = picture(90, 41, 1), picture(27, 60, 2)
    return [
        prompt(f"What is this: {IMAGE} Say.", wide),
        prompt(f"{IMAGE} against {IMAGE}?", tall, picture(5, 7, 3)),
        prompt("No image at all here."),
        prompt(f"Again, {IMAGE}", wide),
    ]


def metric(llm, name):
    return sum(each.value for each in llm.get_metrics() if each.name == f"hotloop:{name}")


class Reference:
    def __init__(self, folder):
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self.model = load(folder, dtype=torch.float32).eval()
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.is_tiled = self.model.config.model_type == "idefics3"
        kind = "Idefics3ImageProcessorPil" if self.is_tiled else "Qwen2VLImageProcessorPil"
        self.processor = getattr(transformers, kind).from_pretrained(folder)

    def inputs(self, given):
        """transformers' token ids, and its other arguments to the model."""
        text, images = given["prompt"], given["multi_modal_data"]["image"]
        options = given.get("mm_processor_kwargs", {})
        if not images:
            return self.tokenizer(text).input_ids, {}
        if self.is_tiled:
            config = self.model.config
            side = config.vision_config.image_size // config.vision_config.patch_size
            rows = (side // config.scale_factor) ** 2
            whole = transformers.Idefics3Processor(self.processor, self.tokenizer, rows)
            made = whole(images=[images], text=[text], return_tensors="pt", **options)
            return made.input_ids[0].tolist(), {"pixel_values": made.pixel_values}
        made = self.processor(images, return_tensors="pt", **options)
        counts = (made.image_grid_thw.prod(1) // 4).tolist()
        pieces = zip(text.split(IMAGE), [*counts, 0], strict=True)
        return self.tokenizer("".join(p + IMAGE * n for p, n in pieces)).input_ids, dict(made)

    @torch.no_grad()
    def logprobs(self, given, tokens):
        """The prompt's ids, and a row for each of `tokens`."""
        ids, others = self.inputs(given)
        whole = torch.tensor([ids + tokens[:-1]])
        if others and not self.is_tiled:
            others["mm_token_type_ids"] = (whole == self.model.config.image_token_id).int()
        elif not self.is_tiled:
            others["position_ids"] = torch.arange(whole.shape[1]).expand(3, 1, -1)
        logits = self.model(whole, use_cache=False, **others).logits
        return ids, logits[0, len(ids) - 1 :].log_softmax(1)

    def check(self, prompts, outputs, tolerance=1e-3):
        for given, output in zip(prompts, outputs, strict=True):
            for sample in output.outputs:
                ids, expected = self.logprobs(given, sample.token_ids)
                assert output.prompt_token_ids == ids
                barred = torch.tensor([self.model.config.image_token_id])
                assert sample.token_ids == expected.index_fill(1, barred, -1e9).argmax(1).tolist()
                if sample.logprobs is not None:
                    assert_logprobs(sample.logprobs, sample.token_ids, expected, 3, tolerance)


def greedy(llm, prompts, max_tokens=6, **options):
    """transformers would take a generated placeholder for an image's, so none is drawn."""
    barred = {llm.config.model.media.token_id: -100}
    return generate(llm, prompts, max_tokens, **{"logprobs": 3, "logit_bias": barred} | options)
