"""A conversation's messages as lists and dicts that refuse a change, which would have no effect."""

from typing import Any, Never, TypeVar, cast

from localspec.errors import OptionError

_Json = TypeVar("_Json")


def read_only(value: _Json) -> _Json:
    """A deep copy that refuses changes. A copy of it, by `copy`, `pickle` or a slice, does not."""
    if isinstance(value, list):
        return cast(_Json, _ReadOnlyList(map(read_only, value)))
    if isinstance(value, dict):
        return cast(_Json, _ReadOnlyDict({key: read_only(each) for key, each in value.items()}))
    return value


def _refuse(*arguments: Any, **keywords: Any) -> Never:
    raise OptionError(
        "A conversation's messages are read-only. Change a copy.deepcopy() of them, and go on "
        "from that with model.conversation(messages=...)."
    )


class _ReadOnlyList(list[Any]):
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (list(self),)


class _ReadOnlyDict(dict[str, Any]):
    pop = popitem = clear = update = setdefault = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self),)
