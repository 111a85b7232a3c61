"""Rows and outcomes as users write and read them."""

import json


def row(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": "hello", "max_tokens": 2}
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False)


def write(path, rows):
    path.write_text("".join(f"{line}\n" for line in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
