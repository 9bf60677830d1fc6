"""Follow each guide from its own text, which also starts its cluster."""

import pytest

from tests.e2e.manual.pages import REPOSITORY, listed_commands, transcript


@pytest.mark.parametrize("guide", sorted(REPOSITORY.glob("docs/guides/*.md")), ids=lambda guide: guide.stem)
def test_a_guide_prints_what_it_shows(guide, terminal):
    (up,) = listed_commands(guide)
    terminal.start_cluster(up)
    terminal.follow(transcript(guide))
