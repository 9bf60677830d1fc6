"""Makes Nova's databases, with a compute service for each node. Run by Nova's Python: CONFIG NAME=UUID..."""

import sys
import uuid

from nova import config, context, objects
from nova.db import migration

objects.register_all()
config.parse_args(["nova-manage"], default_config_files=[sys.argv[1]])
for database in ("api", "main"):
    migration.db_sync(database=database)

admin = context.get_admin_context()
urls = {"transport_url": config.CONF.transport_url, "database_connection": config.CONF.database.connection}
cell = objects.CellMapping(admin, uuid=str(uuid.uuid4()), name="one", **urls)
cell.create()
sizes = dict.fromkeys(("vcpus", "memory_mb", "local_gb", "vcpus_used", "memory_mb_used", "local_gb_used"), 1)
hypervisor = {"hypervisor_type": "QEMU", "hypervisor_version": 1, "cpu_info": "{}", **sizes}
for name, provider in (each.split("=") for each in sys.argv[2:]):
    service = objects.Service(admin, host=name, binary="nova-compute", topic="compute", report_count=0)
    service.create()
    names = {"host": name, "hypervisor_hostname": name, "service_id": service.id}
    objects.ComputeNode(admin, uuid=provider, **names, **hypervisor).create()
    objects.HostMapping(admin, host=name, cell_mapping=cell).create()
