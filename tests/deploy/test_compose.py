import pytest

from tests.deploy.ways import compose_config

pytestmark = pytest.mark.deploy


def test_one_setting_changes_the_count_and_nothing_else():
    default, five = compose_config(), compose_config(RINGYARD_REPLICAS="5")

    assert default["services"]["replica"]["deploy"].pop("replicas") == 3
    assert five["services"]["replica"]["deploy"].pop("replicas") == 5
    assert five == default


def test_only_the_proxy_is_published_and_only_on_loopback():
    config = compose_config()
    services = config["services"]

    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert {name: [port["host_ip"] for port in ports] for name, ports in published.items()} == {"proxy": ["127.0.0.1"]}
    assert config["networks"]["store"]["internal"]
    on_store = {name for name, service in services.items() if "store" in service.get("networks", {})}
    assert on_store == {"replica", "zookeeper-1", "zookeeper-2", "zookeeper-3"}
    for service in services.values():
        assert service["read_only"] and service["cap_drop"] == ["ALL"]


def test_each_zookeeper_node_has_its_own_id_and_volume(site):
    services = compose_config()["services"]
    for number in "123":
        name = f"zookeeper-{number}"
        assert services[name]["environment"]["ZOOKEEPER_ID"] == number
        assert [each["source"] for each in services[name]["volumes"] if each["target"] == "/data"] == [name]
        assert site.covers("zookeeper/keystore.pem", name)
