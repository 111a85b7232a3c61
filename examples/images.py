"""Ask two questions about one image. The second finds the image in the prefix cache.

Needs pip install 'hotloop[images]'.
"""

from PIL import Image, ImageDraw

from hotloop import LLM, SamplingParams

image = Image.new("RGB", (320, 200), "white")
ImageDraw.Draw(image).ellipse((90, 30, 230, 170), "red")
params = SamplingParams(temperature=0, max_tokens=24)
one_tile = {"do_image_splitting": False}

with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs=one_tile) as llm:
    for question in ("What color is the circle?", "Describe the image."):
        parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": question}]
        (output,) = llm.chat([{"role": "user", "content": parts}], params, use_tqdm=False)
        reply = output.outputs[0].text.strip()
        print(f"> {question}\n{reply} [{output.num_cached_tokens} prompt tokens were cached]")
