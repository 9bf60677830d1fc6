"""Nova's own scheduler, run by Nova's Python against the real Placement. Only its database and its queue are absent.

It reads one line of JSON for each call, and answers with the hosts that Nova selected and claimed.
"""

import json
import sys
import uuid
from collections import defaultdict
from datetime import UTC, datetime
from unittest import mock

from nova import monkey_patch

monkey_patch.patch(backend=sys.argv[2])

from nova import config, context, exception, objects  # noqa: E402

objects.register_all()

from nova.scheduler import host_manager, manager  # noqa: E402
from oslo_log import log  # noqa: E402

CELL = str(uuid.uuid4())
OWNER = {"project_id": "project", "user_id": "user"}
servers_by_host, failed_builds = defaultdict(dict), {}


def host_states(self, admin, spec, summaries):
    for provider, summary in summaries.items():
        if summary["parent_provider_uuid"]:
            continue
        name = self.placement_client.get_resource_provider_name(admin, provider)
        state = host_manager.HostState(name, name, CELL)
        state.uuid, state.aggregates, state.instances = provider, [], servers_by_host[name]
        state.service = {"disabled": False, "last_seen_up": datetime.now(UTC)}
        state.failed_builds, state.cpu_allocation_ratio = failed_builds.get(name, 0), 1.0
        yield state


def answer(scheduler, call):
    """A move goes as in Nova's conductor: a migration holds the old allocation, and gives it back after a refusal."""
    failed_builds.update(call["failed_builds"])
    if not call["move"]:
        return schedule(scheduler, call)
    (server,), migration, asker = call["servers"], str(uuid.uuid4()), context.RequestContext(**OWNER)
    assert scheduler.placement_client.move_allocations(asker, server, migration)
    if selections := schedule(scheduler, call):
        scheduler.placement_client.delete_allocation_for_instance(asker, migration, force=True)
    else:
        assert scheduler.placement_client.move_allocations(asker, migration, server)
    return selections


def schedule(scheduler, call):
    servers, sizes = call["servers"], {"memory_mb": 1024, "root_gb": 0, "ephemeral_gb": 0, "swap": 0}
    flavor = objects.Flavor(vcpus=call["cpu"], extra_specs=call["specs"], **sizes)
    spec = objects.RequestSpec(
        flavor=flavor, instance_uuid=servers[0], num_instances=len(servers), is_bfv=False, **OWNER
    )
    spec.scheduler_hints = {key: [value] for key, value in call["hints"].items()}
    spec.image, spec.requested_resources = objects.ImageMeta(properties=objects.ImageMetaProps()), []
    for name in ("ignore_hosts", "force_hosts", "force_nodes", "instance_group", "numa_topology", "pci_requests"):
        setattr(spec, name, None)
    spec.availability_zone = None
    if call["policy"]:
        members = [*servers, *(server for each in servers_by_host.values() for server in each)]
        spec.instance_group = objects.InstanceGroup(policy=call["policy"], members=members, hosts=[], rules={})
        spec.instance_group.policies = [call["policy"]]
    if call["move"]:
        spec.requested_destination = objects.Destination(cell=objects.CellMapping(uuid=CELL))
    try:
        selections = scheduler.select_destinations(
            context.RequestContext(**OWNER),
            spec_obj=spec,
            instance_uuids=servers,
            return_objects=True,
            return_alternates=True,
        )
    except Exception as error:
        if isinstance(getattr(error, "exc_info", [None, None])[1], exception.NoValidHost):
            return []
        raise
    return [[each.nodename for each in selection] for selection in selections]


config.parse_args(["nova-scheduler"], default_config_files=[sys.argv[1]], configure_db=False, init_rpc=False)
log.setup(config.CONF, "nova")
for absent in (
    "nova.rpc.get_notifier",
    "nova.compute.utils.notify_about_scheduler_action",
    "nova.objects.RequestSpec.to_legacy_request_spec_dict",
    "nova.scheduler.host_manager.HostManager.refresh_cells_caches",
    "nova.scheduler.host_manager.HostManager._init_aggregates",
    "nova.scheduler.host_manager.HostManager._init_instance_info",
):
    mock.patch(absent).start()
mock.patch("nova.objects.service.get_minimum_version_all_cells", return_value=objects.service.SERVICE_VERSION).start()
manager.SchedulerManager._get_all_host_states = host_states
scheduler = manager.SchedulerManager()
for line in sys.stdin:
    print(json.dumps(answer(scheduler, json.loads(line))), flush=True)
