"""CSV and its relatives, as people and spreadsheets save them."""

import gzip

import pytest

from ringyard.inventory import text
from ringyard.inventory.files import read_inventory
from ringyard.inventory.text import Hints
from ringyard.server.host_parser import parse_host
from scheduler.model.errors import Invalid, TooLarge

CLEAN = "name,cpu,memory,site\nh1,1.5,256Gi,Zürich\nh2,64,1024Gi,010\n"
SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "an end-of-file mark": CLEAN + "\x1a",
    "carriage returns": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5"),
    "titles and empty rows": 'Our "hosts", May\n"Draft" 2\n,,,\n' + CLEAN.replace("\n", "\n,,,\n\n") + "# end\n",
    "padding and spare columns": CLEAN.replace(",", " , ").replace("\n", ",,\n"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "exponents": CLEAN.replace("64", "6.4E+01"),
    "full-width brackets": CLEAN.replace("Gi", "").replace("memory", "memory\uff08GiB\uff09"),
    "a repeated header": CLEAN.replace("h2", "name,cpu,memory,site\nh2"),
    "synonyms and units": "Host Name,Cores,RAM (GiB),SITE\nh1,1.5,256,Zürich\nh2,64,1 024,010\n",
    "words around headers": "HostName,No. of CPUs,TotalMemoryGiB,Site\nh1,1.5 cores,256,Zürich\nh2,64,1024,010\n",
    "units first": "#,Server,CPU(s),GiB RAM,gpu,site\n1,h1,1.5,256,-,Zürich\n2,h2,64,1024,n/a,010\n",
    "text kept from a spreadsheet": CLEAN.replace("010", '"=""010"""').replace("h1", "h1\u200b"),
    "an exponent under a unit": "name;cpu;memory_gib;site\nh1;1,5;2,56E+02;Zürich\nh2;64;1024;010\n",
    "unit suffixes": 'node,cpu_milli,memory_mib,site\nh1,1500,256 gib,Zürich\nh2,64000,"1,048,576",010\n',
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_was_saved(hosts_in, content):
    specs = [parse_host(host, "host") for host in hosts_in(content)]
    assert [(spec.name, spec.resources, spec.labels) for spec in specs] == [
        ("h1", {"cpu": 1500, "memory": 256 * 2**30}, {"site": "Zürich"}),
        ("h2", {"cpu": 64000, "memory": 2**40}, {"site": "010"}),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("site", ["€5", "œuvre", "“a” é", "½ µ", "São Paulo"])
def test_one_word_at_the_end_of_a_long_file_is_read_in_each_documented_encoding(save, encoding, site):
    for filler in ("", "h1,8,plain\n" * 30_000):
        content = f"name,cpu,site\n{filler}h2,8,{site}\n"
        assert text.read_text(save("a.csv", content.encode(encoding))) == content


def test_prefixes_give_custom_resources_reserves_ratios_and_exact_labels(hosts_in):
    header = "name,cpu,gpu,resource:nvidia.com/MIG,Reserved CPU,overcommit:cpu,label:Cores,GPU Model,node,RESOURCE:IO\n"
    assert hosts_in(header + "h1,8,,7,1,1.5,big,T4,h1.lan,5\n") == [
        {
            "name": "h1",
            "resources": {"cpu": "8", "nvidia.com/MIG": "7", "io": "5"},
            "reserved": {"cpu": "1"},
            "overcommit": {"cpu": "1.5"},
            "labels": {"Cores": "big", "gpu_model": "T4", "node": "h1.lan"},
        }
    ]


def test_a_number_of_cells_divides_a_host_evenly(hosts_in):
    split, whole = hosts_in("name,cpu,memory,gpu,NUMA nodes,images\nh1,9,6Gi,4,2,ci:7 base\nh2,8,,,,\n")
    assert (split["cells"], split["images"]) == ([{"cpu": "4.5", "memory": "3Gi", "gpu": "2"}] * 2, ["ci:7", "base"])
    assert "cells" not in whole


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,gpu,cells\nh1,3,2\n", "do not divide evenly"),
        ("name,cpu,cells\nh1,8,1.5\n", "'1.5' is not a number of NUMA cells"),
        ("Title\n\nname,cpu\nh1,8\n\nh2,lots\n", "hosts.csv, line 6, column 'cpu': 'lots' is not an amount"),
        ("name,Memory\nh1,256\n", "line 2, column 'Memory': '256' has no unit"),
        ('name,cpu\nh1,"1,024"\n', "'1,024' is ambiguous"),
        ("name;cpu\nh1;1.024\n", "'1.024' is ambiguous"),
        ("name\tcpu\nh1\t1.024\nh2\t0,5\n", "'1.024' is ambiguous"),
        ("name,memory\nh1,2.74878E+11\n", "looks rounded"),
        ("name,cpu\nh1,1,5\n", "line 2, column 3: '5' stands under no header"),
        ("name,cpu\n,8\n", "line 2, column 'name': is empty"),
        ("name,cpu,gpu\nh1,n/a,1\n", "'n/a' is not an amount"),
        ("name,cpu\n#N/A,8\n", "'#N/A' is not a valid name"),
        ("rack,name,cpu\n#1,h1,8\n", "may start a comment or be a label"),
        ("name,cpu,rack\nh1,8,#REF!\n", "column 'rack': '#REF!' is a spreadsheet's error"),
        ("name,cpu,serial\nh1,8,1.23457E+15\n", "looks rounded"),
        ("name,cpu,GPU\nh1,8,A100\n", "--column GPU=label:gpu"),
        ("name,RAM\nh1,256\n", "--column 'RAM=memory (GiB)'"),
        ("name,cpu\nh[3-1],8\n", "'3-1' is not a number or a rising range"),
        ("name,cpu\nh1,8\nTotal,8\n", "row of sums"),
        ("name,cpu\nh1,8\nconfidential\n", "line 3: 'confidential' has no resources"),
        ('name,cpu,rack\nh1,8,"r1\nh2,8,r2\n', "line 2: a quote is misplaced"),
        ("name,cpu,cores\nh1,8,4\n", "'cpu' and 'cores' both give cpu"),
        ("name,CPU (GHz)\nh1,3\n", "the unit 'GHz'"),
        ("name,cpu\nh1,8\nh2,8\nh1,4\n", "duplicate host names: 'h1' (hosts.csv, line 2 and hosts.csv, line 4)"),
        ("name,cpu,reserved:cpu\nh1,8,9\n", "hosts.csv, line 2, column 'reserved:cpu': '9': is more"),
        ("h1,8,4Gi\n", "found no header"),
        ("name,cpu\n", "lists no hosts"),
        ("\n", "is empty"),
        (b"PK\x03\x04", "save it as CSV"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot be read"),
        (bytes(range(256)), "is not a text file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(hosts_in, content, message):
    with pytest.raises(Invalid) as raised:
        hosts_in(content)
    assert message in raised.value.detail


def test_a_file_that_unpacks_past_the_limit_is_refused(hosts_in, monkeypatch):
    monkeypatch.setattr(text, "FILE_BYTES", 1000)
    with pytest.raises(TooLarge):
        hosts_in(gzip.compress(b"\n" * 1001))


@pytest.mark.parametrize(
    ("content", "hints", "resources", "labels"),
    [
        ('name,cpu\nh1,"1,024"\n', {"decimal": "comma"}, {"cpu": "1.024"}, None),
        ('name,cpu\nh1,"1,024"\n', {"decimal": "point"}, {"cpu": "1024"}, None),
        ("name;cpu\nh1;1.024,5\n", {"decimal": "comma"}, {"cpu": "1024.5"}, None),
        ("name,cpu,ort\nh1,1,Łódź\n".encode("cp1250"), {"encoding": "cp1250"}, {"cpu": "1"}, {"ort": "Łódź"}),
        (
            "Name,Tag,Speicher,Notes\nBig one,h1,4,x\n",
            {"columns": {"tag": "name", "Speicher": "memory (GiB)", "Notes": "ignore"}},
            {"memory": "4GiB"},
            {"name": "Big one"},
        ),
    ],
)
def test_a_hint_settles_what_is_ambiguous(hosts_in, content, hints, resources, labels):
    (host,) = hosts_in(content, **hints)
    assert (host["name"], host["resources"], host.get("labels")) == ("h1", resources, labels)


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"decimal": "comma"}, "'1.5' is not a number whose decimal mark is ','"),
        ({"encoding": "klingon"}, "is not an encoding"),
        ({"encoding": "ascii"}, "line 2: is not text in ascii"),
        ({"columns": {"rak": "ignore"}}, "no table has the header 'rak'"),
        ({"columns": {"site": "memroy"}}, "'memroy' is no meaning"),
    ],
)
def test_a_wrong_hint_is_refused(hosts_in, hints, message):
    with pytest.raises(Invalid, match=message):
        hosts_in(CLEAN, **hints)


def test_a_row_may_name_a_range_of_hosts(hosts_in):
    assert [host["name"] for host in hosts_in("name,cpu\ngpu[09-11],8\n")] == ["gpu09", "gpu10", "gpu11"]


def test_a_note_names_the_hosts_whose_cpu_or_memory_was_left_empty(save):
    file = save("a.csv", "name,cpu,memory,gpu\nh1,8,8Gi,1\nh2,,8Gi,\nh3,,8Gi,\nh4,8,,\n")
    assert [note.split(", so")[0] for note in read_inventory([file], Hints()).notes[1:]] == [
        "a.csv: no cpu is given for h2 and 1 more",
        "a.csv: no memory is given for h4",
    ]
    assert read_inventory([save("b.csv", "name,cpu\nh1,8\n")], Hints()).notes[1:] == []
