"""Compare the cluster's own history of requests, as it was listed at the end of a run, with what the clients saw."""

from collections.abc import Iterator, Sequence

from chaos.checker.evidence import Document, Violation, ViolationKind, gather, target, violation
from chaos.history import Operation

_KIND = ViolationKind.WRONG_HISTORY


def is_history_read(operation: Operation) -> bool:
    return target(operation).collection == "history"


def check(reads: Sequence[Operation], others: Sequence[Operation]) -> Iterator[Violation]:
    """Every request has been released before the listing, and no outage of a run is too long to bridge."""
    pages = [each for each in reads if "id" not in target(each).query and not each.in_doubt]
    if refused := next((page for page in pages if page.status != 200), None):
        yield violation(_KIND, f"the history answered {refused.status}", refused)
    if refused or not pages or pages[-1].reply["next"] is not None:
        return
    for gap in pages[-1].reply["coverage"]["gaps"]:
        yield violation(_KIND, f"the history has a gap: {gap['cause']}", pages[-1])
    by_id, entries = gather(others), dict[str, tuple[Operation, Document]]()
    for page in pages:
        for entry in page.reply["items"]:
            if entry["uid"] in entries:
                yield violation(_KIND, f"{entry['id']} is in the history twice", entries[entry["uid"]][0], page)
            elif entry["id"] not in by_id or not by_id[entry["id"]].sends:
                yield violation(_KIND, f"{entry['id']} is in the history, but was never accepted", page)
            elif entry["incomplete"]:
                yield violation(_KIND, f"{entry['id']} is incomplete in the history", page)
            entries[entry["uid"]] = page, entry
    reported = set[str]()
    for evidence in by_id.values():
        for sighting, view in evidence.sightings:
            page, found = entries.get(view["uid"], (pages[-1], None))
            wrong = _difference(view, found) if found else "is missing from the history"
            if wrong and view["uid"] not in reported:
                reported.add(view["uid"])
                yield violation(_KIND, f"{view['id']} {wrong}", sighting, page)


def _difference(view: Document, entry: Document) -> str:
    """What the entry lacks of one sight of its request."""
    state, hosts = view.get("state", "placed"), {each["host"] for each in view["instances"]}
    if (view["id"], view.get("tenant", "default")) != (entry["id"], entry["tenant"]):
        return f"is in the history as {entry['id']} of {entry['tenant']}"
    if state == "placed" and not any(hosts <= set(run["hosts"]) for run in entry["runs"]):
        return f"ran on {', '.join(sorted(hosts))}, but no run in the history did"
    if state not in ("placed", "pending") and entry["outcome"] != state:
        return f"was seen {state}, but its outcome in the history is {entry['outcome']}"
    return ""
