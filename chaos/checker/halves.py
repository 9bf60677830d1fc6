"""A history has two halves that share no host, pool or tenant.

Plain requests stay as they were placed, so much is certain about them. In the annex they wait, change and end.
"""

from collections.abc import Sequence

from msgspec import structs

from chaos.checker.evidence import Document, target
from chaos.history import Operation


def split(operations: Sequence[Operation]) -> tuple[list[Operation], list[Operation]]:
    """The plain half, and the annex. A list is in both, each time with that half's items."""
    plain: list[Operation] = []
    annex: list[Operation] = []
    for operation in operations:
        named = target(operation)
        if named.collection not in ("requests", "hosts", "pools"):
            annex.append(operation)
        elif named.name or operation.method != "GET":
            (annex if _is_annex_call(operation) else plain).append(operation)
        elif operation.status == 200:
            for half in plain, annex:
                items = [each for each in operation.reply["items"] if is_annex(each) == (half is annex)]
                half.append(structs.replace(operation, reply=operation.reply | {"items": items}))
        else:
            plain.append(operation)
    return plain, annex


def is_annex(document: Document) -> bool:
    """For a request, a host or a pool."""
    return bool(document.get("tenant", "default") != "default" or document.get("name", "").startswith("annex-"))


def _is_annex_call(operation: Operation) -> bool:
    named = target(operation)
    if named.collection == "requests":
        return is_annex(named.query if named.name else operation.body)
    return is_annex({"name": named.name}) if named.name else any(map(is_annex, operation.body["hosts"]))
