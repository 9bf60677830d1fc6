import pytest

from ring import journal
from ring.journal import JOURNAL, Position
from ring.store import Committed, Create


@pytest.fixture
async def store(connect):
    """Entries a and b in epoch 0, none in epoch 1, and c, d and e in epoch 2."""
    store = await connect()
    await store.commit([Create(JOURNAL), *(Create(journal.segment(epoch)) for epoch in range(3))])
    for epoch, entry in [(0, b"a"), (0, b"b"), (2, b"c"), (2, b"d"), (2, b"e")]:
        await store.commit([journal.append(epoch, entry)])
    return store


async def read_all(store, position):
    found = b""
    while True:
        page, position = await journal.read_entries(store, position)
        if not page:
            return found, position
        found += b"".join(data for _, data in page)


async def test_entries_are_read_in_order_across_epochs(store):
    assert await read_all(store, Position()) == (b"abcde", Position(2, 3))
    assert await journal.head(store) == Position(2, 3)


@pytest.mark.parametrize("count", [31, 32, 33, journal.PAGE + 1])
async def test_a_page_has_every_entry_up_to_its_size(store, count):
    await store.commit([journal.append(2, b"%d" % number) for number in range(count)])
    page, end = await journal.read_entries(store, Position(2, 3))
    assert page == [(Position(2, 3 + number), b"%d" % number) for number in range(min(count, journal.PAGE))]
    assert end == Position(2, 3 + len(page))


async def test_trimming_keeps_the_rest_and_tells_a_late_reader(store):
    while ops := await journal.plan_trim(store, Position(2, 1), most=1):
        assert isinstance(await store.commit(ops), Committed)
    assert await store.children([JOURNAL]) == [["2"]]
    assert await read_all(store, await journal.oldest(store)) == (b"de", Position(2, 3))
    with pytest.raises(journal.Trimmed):
        await journal.read_entries(store, Position(2, 0))
