"""Unit files as requests. What they should mean is from fleet's manual, and from systemd's."""

import pytest

from ringyard.inventory.files import read_request
from ringyard.inventory.services import parse_environment_file, parse_service
from scheduler.model.errors import Invalid

RUNS = "[Service]\nExecStart=/bin/a\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="web@1.service", saved_as=None, encoding="utf-8"):
        (tmp_path / (saved_as or name)).write_bytes(text.encode(encoding))
        return read_request(tmp_path / name)

    return read


def test_an_instance_is_made_from_its_template_and_keeps_every_section(read):
    text = "[X-Fleet]\nMachineOf=%p.socket db@%i.service\nConflicts=%p@*.service\nConflicts=%N.* %n\n[X-Own]\nA=%i\nA=2"
    request = read(text, saved_as="web@.service")
    assert (request["id"], request["resources"], request["wait"]) == ("web@1.service", {}, "forever")
    assert request["unit"] == {
        "machine_of": ["web.socket", "db@1.service"],
        "conflicts": ["web@*.service", "web@1.*", "web@1.service"],
    }
    assert request["annotations"]["unit"]["X-Own"] == {"A": ["%i", "2"]}
    assert read("[X-Fleet]\nGlobal=true")["unit"] == {"global": True}  # A file of its own comes first.


def test_every_key_of_the_metadata_must_match_with_any_of_its_values(read):
    text = '[X-Fleet]\nMachineMetadata="region=east" "job=foo"\nX-ConditionMachineMetadata=region=west "job=b r"'
    assert read(text)["where"] == {"region": ["east", "west"], "job": ["foo", "b r"]}


def test_a_machine_is_named_by_its_id_or_as_a_host(read):
    assert read(f"[X-Fleet]\nMachineID={'0f' * 16}")["where"] == {"ringyard/machine-id": ["0f" * 16]}
    assert read("[X-Fleet]\nMachineID=%i", "web@node-7.service")["where"] == {"host": ["node-7"]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    text = "# A comment\n[Service]\nExecStart = /bin/echo é \\\n; left out\n  b\nCPUQuota=150%\nMemoryMax=1G\n"
    clean = read(text)
    assert clean["resources"] == {"cpu": "1.5", "memory": f"{2**30}B"}
    assert parse_service(clean["run"]["service"], "").commands["ExecStart"][0].arguments == ["/bin/echo", "é", "b"]
    assert read(text.replace("\n", " \r\n"), encoding=encoding) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[X-Fleet]\nConflict=a", "unknown option 'Conflict'.*Conflicts"),
        ("[X-Fleet]\nReplaces=a", "unknown option 'Replaces'"),
        ("[x-fleet]\nGlobal=true", r"must be written \[X-Fleet\]"),
        ("[X-Fleet]\nMachineOf=%n", "cycle: web@1.service -> web@1.service"),
        ("[X-Fleet]\nGlobal=true\nMachineOf=a.service", "MachineOf: cannot be combined with Global"),
        ("[X-Fleet]\nGlobal=perhaps", "neither true nor false"),
        ("[X-Fleet]\nMachineMetadata=region", "not key=value"),
        ("[X-Fleet]\nMachineMetadata=cores>=4", "not key=value"),
        ("[X-Fleet]\nMachineID=a\nMachineID=b", "more than one machine"),
        ("[X-Fleet]\nConflicts=%H", "%H is not supported"),
        ("[Service]\nExecStart=/bin/date +%s", "write %%"),
        ("[Service]\nExecStart=/bin/echo 'a", "never closed"),
        ("[Service]\nExecStart=/bin/a\nExecStart=/bin/b", "only Type=oneshot"),
        ("[Service]\nExecstart=/bin/a", "Execstart.*ExecStart"),
        (f"{RUNS}DynamicUser=yes\nProtectSystem=strict", r"\[Service\] DynamicUser, ProtectSystem: a worker cannot"),
        (f"{RUNS}SettingOfALaterSystemd=1", "SettingOfALaterSystemd: a worker cannot"),
        (f"{RUNS}CapabilityBoundingSet=", "CapabilityBoundingSet: a worker cannot"),
        (f"{RUNS}user=nobody", "user: a worker cannot.*User"),
        (f"{RUNS}StandardOutput=null", "StandardOutput: a worker cannot"),
        (f"{RUNS}Nice=-5", "Nice: '-5' is not from 0 to 19"),
        (f"{RUNS}EnvironmentFile=-env", "EnvironmentFile: 'env' is not an absolute path"),
        (f"{RUNS}[Unit]\nConditionVirtualization=no", r"\[Unit\] ConditionVirtualization: a worker cannot"),
        (f"{RUNS}[Unit]\nConditionPathExists=!flag", r"\[Unit\] ConditionPathExists: 'flag' is not an absolute"),
        (f"{RUNS}[Unit]\nBindsTo=db.service", "BindsTo: .*MachineOf; add db.service"),
        (f"{RUNS}[unit]\nConditionPathExists=/a", r"must be written \[Unit\]"),
        ("ExecStart=/bin/a", "line 1.*before the first"),
        ("", "empty"),
    ],
)
def test_a_bad_unit_is_refused_by_name(read, text, message):
    with pytest.raises(Invalid, match=message):
        read(text)


def test_what_the_unit_section_asks_of_a_host_goes_to_the_worker(read):
    unit = "[Unit]\nAfter=a.target\nBindsTo=db@%i.service\nRequires=db@1.service b.service\nAssertPathExists=/srv/%i\n"
    service = read(f"{RUNS}PrivateTmp=no\nStandardOutput=journal\n{unit}[X-Fleet]\nMachineOf=db@%i.service")["run"]
    assert (service["service"]["Requires"], service["service"]["AssertPathExists"]) == (["b.service"], ["/srv/1"])
    assert "run" not in read("[Unit]\nConditionVirtualization=no\n[Service]\nProtectSystem=strict")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A = one  two \t\r\n", "one  two"),
        ("A=one \\\ntwo\\ \n", "one two "),
        ('A=it\'s "so" # too\n', 'it\'s "so" # too'),
        ("A='one\\\nB=two' \n", "one\\\nB=two"),
        ('A="one\n#\\"two\\"\\n\\$\\\\ \\\nthree"\n', 'one\n#"two"\\n$\\ three'),
        ("A='one' \"two\"three\n", "onetwothree"),
        ("# B='\n; C=1\nno assignment\nexport D=1\nA=1\nA=\n", ""),
    ],
)
def test_an_environment_file_is_read_by_systemds_rules(text, value):
    assert parse_environment_file(text) == {"A": value}


def test_a_template_itself_is_refused(read):
    with pytest.raises(Invalid, match=r"such as web@1\.service"):
        read("[Service]\nExecStart=/bin/true", "web@.service")
