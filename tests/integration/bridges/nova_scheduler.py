"""Nova's own scheduler, run by Nova's Python against the real Placement. Only its database and its queue are absent.

It reads one line of JSON for each call, and answers with the hosts that Nova selected and claimed.
"""

import json
import sys
import uuid
from unittest import mock

from nova import monkey_patch

monkey_patch.patch(backend=sys.argv[2])

from nova import config, context, exception, objects  # noqa: E402

objects.register_all()

from nova.scheduler import host_manager, manager  # noqa: E402
from oslo_log import log  # noqa: E402

CELL = str(uuid.uuid4())


def host_states(self, admin, spec, summaries):
    for provider in summaries:
        name = self.placement_client.get_resource_provider_name(admin, provider)
        state = host_manager.HostState(name, name, CELL)
        state.uuid, state.aggregates, state.instances = provider, [], {}
        yield state


def schedule(scheduler, call):
    servers, owner = call["servers"], {"project_id": "project", "user_id": "user"}
    flavor = objects.Flavor(vcpus=call["cpu"], memory_mb=1024, root_gb=0, ephemeral_gb=0, swap=0, extra_specs={})
    spec = objects.RequestSpec(
        flavor=flavor, instance_uuid=servers[0], num_instances=len(servers), is_bfv=False, **owner
    )
    spec.scheduler_hints = {key: [value] for key, value in call["hints"].items()}
    spec.image, spec.requested_resources = objects.ImageMeta(properties=objects.ImageMetaProps()), []
    for name in ("ignore_hosts", "force_hosts", "force_nodes", "instance_group", "numa_topology", "pci_requests"):
        setattr(spec, name, None)
    spec.availability_zone = None
    try:
        selections = scheduler.select_destinations(
            context.RequestContext(**owner),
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
    print(json.dumps(schedule(scheduler, json.loads(line))), flush=True)
