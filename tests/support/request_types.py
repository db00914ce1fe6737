"""Sample requests made from a client's own types, which vary one field at a time."""

import collections.abc
import functools
import types
import typing
from dataclasses import dataclass

import pydantic
import typing_extensions as extensions

ABSENT = object()
TAGS = ("type", "role")
_SAMPLES = {str: ["alpha", "beta"], int: [2, 3], float: [0.25, 0.5], bool: [False, True]}
# For an object of any shape, which is a tool where its shape matters.
_OBJECTS = [{"type": "function", "name": n, "function": {"name": n}} for n in _SAMPLES[str]]
_WRAPPERS = (extensions.Required, extensions.NotRequired, extensions.Annotated)


@dataclass(frozen=True)
class Variation:
    """Requests that differ only at `path`. One of its steps is a field, or a `[tag]` in a union."""

    path: tuple[str, ...]
    bodies: list


@functools.cache
def fields_of(kind):
    """Each field's type, and whether it is required. None if `kind` has no fields."""
    if extensions.is_typeddict(kind):
        hints = extensions.get_type_hints(kind, include_extras=True)
        return {name: (hint, _is_required(hint)) for name, hint in hints.items()}
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        fields = kind.model_fields.items()
        return {f.alias or name: (f.annotation, f.is_required()) for name, f in fields}
    return None


def _is_required(hint):
    origin = typing.get_origin(hint)
    inner = origin is extensions.Annotated and _is_required(typing.get_args(hint)[0])
    return origin is extensions.Required or inner


def members_of(hint):
    origin = typing.get_origin(hint)
    if isinstance(hint, extensions.TypeAliasType):
        return members_of(hint.__value__)
    if origin in _WRAPPERS:
        return members_of(typing.get_args(hint)[0])
    if origin in (typing.Union, types.UnionType):
        return [member for each in typing.get_args(hint) for member in members_of(each)]
    return [] if hint is types.NoneType else [hint]


def _item_of(kind):
    """The type of a list's items, or None."""
    origin = typing.get_origin(kind)
    listed = isinstance(origin, type) and origin not in (dict, collections.abc.Mapping)
    return typing.get_args(kind)[0] if listed else None


def _tags_of(kind):
    """The field that tells it from the others in a union, and that field's values."""
    fields = fields_of(kind)
    for name in TAGS:
        if values := name in fields and typing.get_args(members_of(fields[name][0])[0]):
            return name, values
    return None, ()


class Sampler:
    """`given` has the samples for fields of these names. Those in `needed` count as required."""

    def __init__(self, given, needed):
        self._given, self._needed = given, {*TAGS, *needed}

    def samples(self, hint, name=""):
        """Small values of the type, of which an object has its tag and its required fields."""
        if name in self._given:
            return self._given[name]
        return [value for kind in members_of(hint) for value in self._samples(kind)]

    def variations(self, kind, is_settled, path=(), place=lambda value: value):
        """Of each field of an object. Those below a path that `is_settled` are left out."""
        base = self._samples(kind)[0]
        for name, (hint, required) in fields_of(kind).items():
            if name == _tags_of(kind)[0]:
                continue

            def with_field(value, name=name):
                return place({k: v for k, v in (base | {name: value}).items() if v is not ABSENT})

            values = [ABSENT] * (not required) + self.samples(hint, name)
            yield Variation((*path, name), list(map(with_field, values)))
            if not (is_settled((*path, name)) or name in self._given):
                yield from self._inside(hint, is_settled, (*path, name), with_field)

    def _inside(self, hint, is_settled, path, place):
        for kind in members_of(hint):
            if item := _item_of(kind):
                yield from self._inside(item, is_settled, path, lambda v: place([v]))
            elif fields_of(kind) and _tags_of(kind)[0]:
                (name, tags), [base] = _tags_of(kind), self._samples(kind)
                own = (*path, f"[{tags[0]}]")
                yield Variation(own, [place(base | {name: tag}) for tag in tags])
                if not is_settled(own):
                    yield from self.variations(kind, is_settled, own, place)
            elif fields_of(kind):
                yield from self.variations(kind, is_settled, path, place)

    def _samples(self, kind):
        if typing.get_origin(kind) in (typing.Literal, extensions.Literal):
            return list(typing.get_args(kind))
        if fields := fields_of(kind):
            wanted = (name for name, (_, must) in fields.items() if must or name in self._needed)
            return [{name: self._first(fields[name][0], name) for name in wanted}]
        if item := _item_of(kind):
            return [[value] for value in self.samples(item)]
        return _SAMPLES.get(kind, _OBJECTS)

    def _first(self, hint, name):
        samples = self._given.get(name) or self._samples(members_of(hint)[0])
        return samples[0]
