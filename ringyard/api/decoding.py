"""The decoder of bodies: from JSON to typed values, with errors that name the field."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

import msgspec

from scheduler.model import limits
from scheduler.model.errors import Invalid
from scheduler.model.names import did_you_mean, shown

T = TypeVar("T")
_PLACE = re.compile(r"(.*?)(?: - at `(?:key` in `)?\$([^`]*)`)?", re.DOTALL)
_UNKNOWN = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_STEP = re.compile(r"\.(\w+)|\[[^]]*\]")
_TOO_DEEP = f"JSON is nested more than {limits.JSON_DEPTH} deep"
_DECODERS: dict[type, msgspec.json.Decoder[Any]] = {}


class Body(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """What users send. Unknown fields are refused."""


def join(field: str, name: str) -> str:
    return f"{field}.{name}" if field and name else field or name


def decode(data: bytes | msgspec.Raw, kind: type[T], field: str = "") -> T:
    try:
        body: T = _decoder(kind).decode(data.removeprefix(b"\xef\xbb\xbf") if isinstance(data, bytes) else data)
    except msgspec.ValidationError as error:
        raise _invalid(error, kind, field) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(f"the body is not valid JSON: {error if data else 'it is empty'}") from None
    except InvalidOperation:
        raise Invalid("the body has a number that is out of range") from None
    except RecursionError:
        raise Invalid(_TOO_DEEP) from None
    return body


def convert(plain: object, kind: type[T], field: str = "") -> T:
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise _invalid(error, kind, field) from None


def without_spaces(data: bytes | msgspec.Raw) -> bytes | msgspec.Raw:
    """The same JSON without white space. What is not JSON comes back as it is."""
    try:
        return msgspec.json.format(bytes(data), indent=-1)
    except msgspec.DecodeError:
        return data
    except RecursionError:
        raise Invalid(_TOO_DEEP) from None


def whole(number: float, field: str) -> int:
    """JSON has one kind of number, so 2.0 is 2."""
    if number != int(number):
        raise Invalid(f"{field}: {number} is not a whole number")
    return int(number)


def check_depth(value: object, field: str, depth: int) -> None:
    """`depth` counts the objects and lists around `value`."""
    if isinstance(value, dict | list):
        if depth >= limits.JSON_DEPTH:
            raise Invalid(f"{field}: {_TOO_DEEP}")
        for inner in value.values() if isinstance(value, dict) else value:
            check_depth(inner, field, depth + 1)


def _decoder(kind: type) -> msgspec.json.Decoder[Any]:
    if kind not in _DECODERS:
        _DECODERS[kind] = msgspec.json.Decoder(kind, float_hook=Decimal)
    return _DECODERS[kind]


def _invalid(error: msgspec.ValidationError, kind: type, field: str) -> Invalid:
    match = _PLACE.fullmatch(str(error))
    assert match
    message, place = match[1], (field + (match[2] or "")).lstrip(".")
    if unknown := _UNKNOWN.fullmatch(message):
        hint = did_you_mean(unknown[1], _fields_at(kind, match[2] or ""))
        return Invalid(f"{place or 'the body'}: unknown field {shown(unknown[1])}{hint}")
    if missing := _MISSING.fullmatch(message):
        return Invalid(f"{join(place, missing[1])}: this field is required")
    return Invalid(f"{place or 'the body'}: {message[0].lower()}{message[1:200]}")


def _fields_at(kind: type, path: str) -> list[str]:
    """The fields of the object at a path of msgspec's, such as `.members[0].run`."""
    found = _alternatives(msgspec.inspect.type_info(kind))
    for name in _STEP.findall(path):
        found = [each for outer in found for inner in _children(outer, name) for each in _alternatives(inner)]
    return [field.encode_name for each in found for field in getattr(each, "fields", ())]


def _children(info: msgspec.inspect.Type, name: str) -> list[msgspec.inspect.Type]:
    """The type of a struct's field; or, without a name, that of a collection's items."""
    if isinstance(info, msgspec.inspect.StructType):
        return [field.type for field in info.fields if field.encode_name == name]
    return [getattr(info, part) for part in ("item_type", "value_type") if hasattr(info, part)]


def _alternatives(info: msgspec.inspect.Type) -> list[msgspec.inspect.Type]:
    if isinstance(info, msgspec.inspect.Metadata):
        return _alternatives(info.type)
    if isinstance(info, msgspec.inspect.UnionType):
        return [each for member in info.types for each in _alternatives(member)]
    return [info]
