import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringyard.api.roles import Role
from ringyard.cli import tokens as commands
from ringyard.cli.main import run
from ringyard.server.access.tokens import Keyring, parse_tokens, read_tokens
from scheduler.model.errors import Invalid


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tokens.json"


@pytest.fixture
def token(path, capsys):
    return lambda *words: (run(["token", *words, "--tokens", str(path)]), *capsys.readouterr())


def test_a_token_is_printed_once_and_stored_hashed(token, path):
    secret = token("create", "ci", "--role", "submitter", "--tenant", "shop")[1].strip()
    assert secret not in path.read_text() and stat.S_IMODE(path.stat().st_mode) == 0o600
    keyring = Keyring(read_tokens(path))
    assert keyring.find(secret).tenant == "shop"
    assert [keyring.find(other) for other in (secret[:-1], "", "\udcff", read_tokens(path)[0].sha256)] == [None] * 4
    listed = json.loads(token("list", "-o", "json")[1])
    assert listed == {"items": [{"name": "ci", "role": "submitter", "tenant": "shop", "host": None}]}
    assert token("list")[1].split()[-4:] == ["ci", "submitter", "shop", "-"]
    path.chmod(0o640)
    assert token("revoke", "ci")[0] == 0
    assert read_tokens(path) == [] and stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("create a --role submitter", 2, "--tenant: the role submitter needs one"),
        ("create a --role agent", 2, "--host: the role agent needs one"),
        ("create a --role admin --tenant t", 2, "--tenant: only the role submitter or executor takes one"),
        ("create a/b --role admin", 2, "not a valid name"),
        ("create ops --role reader", 1, "already has a token named ops"),
        ("revoke other", 1, "no token named other"),
    ],
)
def test_a_bad_command_changes_nothing(token, path, words, status, cause):
    token("create", "ops", "--role", "admin")
    before = path.read_bytes()
    got, out, err = token(*words.split())
    assert (got, out, path.read_bytes()) == (status, "", before) and cause in err


def test_no_part_of_a_file_passes_for_the_whole_or_is_written_over(token, path):
    for name in "ab":
        token("create", name, "--role", "admin")
    whole = path.read_bytes().rstrip()
    for length in range(len(whole)):
        with pytest.raises(Invalid):
            parse_tokens(whole[:length])
    path.write_bytes(whole[:-5])
    assert token("create", "c", "--role", "admin")[0] == 2 and path.read_bytes() == whole[:-5]


def test_a_token_pasted_as_a_hash_is_not_repeated():
    with pytest.raises(Invalid, match=r"^tokens\[0\].sha256: must be 64 hexadecimal digits in lower case$"):
        parse_tokens(b'{"tokens": [{"name": "a", "role": "admin", "sha256": "ry_secret"}]}')


def test_commands_at_the_same_time_lose_no_token(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: commands.create(f"t{number}", Role.READER, path), range(16)))
    assert len(read_tokens(path)) == 16
