"""Makes the fuzzers' inputs: changes to valid data, damage to bytes, and values of a given type.

A field that names a host, a URL or a folder is `pinned`: it only ever takes one of the values that
its fuzzer lists. For the same reason no fuzzer damages the bytes of an input that has such a field.
"""

import copy
import math
import random

from msgspec import inspect

INTEGERS = [0, 1, 2, 3, 7, -1, -2, 64, 319, 320, 1000, 2**16, 2**30, 2**31 - 1, 2**31, 2**63 - 1]
INTEGERS += [-(2**63), 2**64 - 1]
FLOATS = [0.0, 1.0, 0.5, -1.5, 1e-6, 1e-45, 5e-324, 1e6, 1e30, 1e39, 1e308, -1e308]
FLOATS += [math.nan, math.inf, -math.inf]
TEXTS = ["", " ", "a", "0", "-1", "\0", "\n", "{", "(", "{0}{x}", "%s", ".", "é🦩", "x" * 5000]
ODD = [None, True, False, [], [[]], [None], [1], [-1, 2], ["a"], [{}], {}, {"": None}, {"a": 1}]
ODD += [{"type": {}}, {"a": {"b": []}}]
BEYOND_MESSAGEPACK = [2**64, 10**400, "\ud800"]


class Mutator:
    def __init__(self, seed, pinned=None, odd=()):
        self.rng, self.pinned = random.Random(seed), pinned or {}
        self._odd = [*ODD, *ODD, *INTEGERS, *FLOATS, *TEXTS, *odd]

    def mutate(self, valid, keys=()):
        """A changed copy, and its changes by path. keys: those that a dict may gain."""
        root, changes = [copy.deepcopy(valid)], {}
        for _ in range(self.rng.choice([1, 1, 1, 2, 3])):
            parent, key, path = self._place(root, keys)
            if key in self.pinned:
                parent[key] = self.rng.choice(self.pinned[key])
            elif isinstance(parent, dict) and key not in parent:
                parent[key] = copy.deepcopy(self.rng.choice(self._odd))
            elif parent is not root and self.rng.random() < 0.12:
                del parent[key]
                changes[path] = ...
                continue
            else:
                parent[key] = copy.deepcopy(self._other(parent[key]))
            changes[path] = copy.deepcopy(parent[key])
        return root[0], changes

    def sweep(self, valid, most):
        """The changes that put each edge of its type, and a few other types, in each place."""
        changes = [{path: new} for path, old in _places(valid) for new in _edges(old)]
        return self.rng.sample(changes, min(most, len(changes)))

    def damage(self, data, within=None):
        """A few bytes changed, repeated or cut out. within: only among the first so many."""
        data, rng = bytearray(data), self.rng
        for _ in range(rng.choice([1, 1, 2, 5])):
            at = rng.randrange(min(len(data), within or len(data)) + 1)
            run = data[at : at + rng.choice([1, 2, 8, 40])]
            data[at : at + len(run)] = rng.choice(
                [b"", run * 2, rng.randbytes(len(run)), b"\xff" * len(run), bytes(len(run))]
            )
        return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)

    def split(self, text):
        cuts = sorted(self.rng.choices(range(len(text) + 1), k=self.rng.randrange(30)))
        return [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    def draw(self, kind, depth=6):
        """Plain data that has the form of a type, as `msgspec.inspect` describes it."""
        rng = self.rng
        length = rng.choice([0, 1, 1, 2, 3]) if depth > 0 else 0
        match kind:
            case inspect.Metadata():
                return self.draw(kind.type, depth)
            case inspect.UnionType():
                return self.draw(rng.choice(kind.types), depth)
            case inspect.StructType():
                return self._draw_struct(kind, depth)
            case inspect.CollectionType():
                return [self.draw(kind.item_type, depth - 1) for _ in range(length)]
            case inspect.DictType():
                pair = kind.key_type, kind.value_type
                return dict([self.draw(each, depth - 1) for each in pair] for _ in range(length))
            case inspect.LiteralType():
                return rng.choice(kind.values)
            case inspect.IntType() | inspect.FloatType():
                return self._draw_number(kind)
            case inspect.StrType():
                return rng.choice(TEXTS)
            case inspect.BytesType():
                return rng.randbytes(rng.choice([0, 1, 32]))
            case inspect.BoolType():
                return rng.random() < 0.5
            case inspect.NoneType():
                return None
            case inspect.CustomType():  # an array, of the frame that follows the message
                return [rng.choice(["<i4", "<i4", "<i8", "<f4", "|u1"]), [-1], 1]
        return copy.deepcopy(rng.choice(self._odd))

    def vary(self, valid, kind):
        """A copy of valid data in which a field or two, at any depth, are drawn anew."""
        kind = _fitting(kind, valid)
        if isinstance(kind, inspect.CollectionType) and valid:
            at = self.rng.randrange(len(valid))
            return [self.vary(x, kind.item_type) if i == at else x for i, x in enumerate(valid)]
        if not isinstance(kind, inspect.StructType) or kind.array_like or not kind.fields:
            return self.draw(kind)
        varied = dict(valid)
        weights = [4 if isinstance(valid.get(x.encode_name), dict) else 1 for x in kind.fields]
        for field in self.rng.choices(kind.fields, weights, k=self.rng.choice([1, 1, 2])):
            if (name := field.encode_name) in self.pinned:
                varied[name] = self.rng.choice(self.pinned[name])
            elif name in valid:
                varied[name] = self.vary(valid[name], field.type)
            else:
                varied[name] = self.draw(field.type)
        return varied

    def change(self, valid, kind, keys=()):
        """Either keeps to the type, with values that may be wrong, or heeds no type at all."""
        return self.vary(valid, kind) if self.rng.random() < 0.5 else self.mutate(valid, keys)[0]

    def _draw_struct(self, kind, depth):
        share = 1 if kind.array_like else min(0.5, 2 / max(len(kind.fields), 1))
        fields = {kind.tag_field: kind.tag} if kind.tag_field else {}
        for field in kind.fields:
            if field.required or self.rng.random() < share:
                choices = self.pinned.get(field.encode_name)
                value = self.rng.choice(choices) if choices else self.draw(field.type, depth - 1)
                fields[field.encode_name] = value
        return list(fields.values()) if kind.array_like else fields

    def _draw_number(self, kind):
        numbers = INTEGERS + INTEGERS[:4] * 3 if isinstance(kind, inspect.IntType) else FLOATS
        low = next((x for x in (kind.ge, kind.gt) if x is not None), -math.inf)
        high = math.inf if kind.le is None else kind.le
        return min(max(self.rng.choice(numbers), low), high)

    def _place(self, root, keys):
        """Each field is as likely as another, however long the lists in it."""
        parent, key, path = root, 0, ()
        while isinstance(value := parent[key], dict | list) and key not in self.pinned:
            if self.rng.random() < (0.02 if parent is root else 0.25):
                break
            if isinstance(value, dict) and keys and self.rng.random() < 0.3:
                return value, (new := self.rng.choice(keys)), (*path, new)
            if not value:
                break
            names = list(value) if isinstance(value, dict) else range(len(value))
            sizes = [3 if isinstance(value[name], dict | list) else 1 for name in names]
            parent, key = value, self.rng.choices(names, sizes)[0]
            path += (key,)
        return parent, key, path

    def _other(self, value):
        """Half of the time a value of the same type, since that gets past the first check."""
        near = []
        if isinstance(value, bool):
            near = [not value]
        elif isinstance(value, int):
            near = [value - 1, value + 1, value // 2, value * 2, -value] * 2
            near = INTEGERS + [each for each in near if -(2**63) <= each < 2**64]
        elif isinstance(value, float):
            near = FLOATS
        elif isinstance(value, str):
            damaged = self.damage(value.encode(errors="replace")).decode(errors="replace")
            near = [*TEXTS, value.upper(), value[:-1], value * 2, *[damaged] * 10]
        elif isinstance(value, bytes):
            near = [self.damage(value)]
        elif isinstance(value, list):
            near = [value * 2, value[1:], value[::-1], value[:1] * 40, [value]]
        return self.rng.choice(near if near and self.rng.random() < 0.5 else self._odd)


def _places(value, path=()):
    """Of a list or a large table, only the first entries."""
    if isinstance(value, dict | list):
        names = list(value) if isinstance(value, dict) else range(len(value))
        for name in names[: 60 if isinstance(value, dict) and len(value) <= 60 else 2]:
            yield (*path, name), value[name]
            yield from _places(value[name], (*path, name))


def _edges(value):
    edges = [value + "\0", "x" * 300] if type(value) is str else []  # neither can name a file
    if value is None or type(value) is int:
        edges += [0, 1, -1, (value or 2) + 1, 2**30, 2**62, 2**64]
    if value is None or type(value) is float:
        edges += [0.0, 1.0, 5e-324, 1e-30, 1e30, 1e308, math.nan]
    return [..., None, value is not True, "a", [], [{}], {"a": 1}, *edges]


def _fitting(kind, valid):
    """Of a union, the struct or the list that this value is."""
    if isinstance(kind, inspect.Metadata):
        return _fitting(kind.type, valid)
    for each in kind.types if isinstance(kind, inspect.UnionType) else ():
        if isinstance(each, inspect.StructType) and isinstance(valid, dict):
            if valid.get(each.tag_field) == each.tag:
                return each
        elif isinstance(each, inspect.CollectionType) and isinstance(valid, list):
            return each
    return kind


def differ(valid, changes):
    """A copy with changes as `Mutator.mutate` reports them. `...` removes what is there."""
    root = [copy.deepcopy(valid)]
    for path, value in changes.items():
        parent, key = root, 0
        for step in path if isinstance(path, tuple) else (path,):
            parent, key = parent[key], step
        if value is ...:
            del parent[key]
        else:
            parent[key] = value
    return root[0]
