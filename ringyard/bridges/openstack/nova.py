"""A filter and a weigher for nova-scheduler. Nova imports this module; nothing else does."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nova.scheduler import filters, utils, weights
from nova.scheduler.weights import affinity, compute, cross_cell
from oslo_config import cfg
from oslo_log import log as logging

from ringyard import Client, RingyardError
from ringyard.bridges.openstack.advice import Adviser, Boot, NoHost, Offer, offer_of

LOG = logging.getLogger(__name__)
CONF = cfg.CONF
CONF.register_opts(
    [
        cfg.ListOpt("url", help="Ringyard's replicas. The default is RINGYARD_URL."),
        cfg.StrOpt("token", secret=True, help="A submitter's token. The default is RINGYARD_TOKEN."),
        cfg.StrOpt("platform", default="openstack", help="The --name of the bridge."),
        cfg.StrOpt("tenant", help="The tenant of every server. The default is the id of its project."),
        cfg.FloatOpt("timeout", default=10.0, min=0.1, help="Seconds to keep trying one call."),
        cfg.StrOpt("on_error", default="hold", choices=("hold", "skip"), help="What to do if Ringyard fails."),
        cfg.FloatOpt("weight_multiplier", default=1e6, help="The weight of Ringyard's order among the weighers."),
    ],
    group="ringyard",
)

_PREFERENCES = (
    compute.BuildFailureWeigher(),
    cross_cell.CrossCellWeigher(),
    affinity.ServerGroupSoftAffinityWeigher(),
    affinity.ServerGroupSoftAntiAffinityWeigher(),
)
"""Nova's weighers that know what Ringyard does not, the strongest first. Ringyard chooses among their best hosts."""


@dataclass
class _Round:
    """What is known during one call to the scheduler, which may be for many servers."""

    allowed: list[str] = field(default_factory=list)
    chosen: dict[str, str] = field(default_factory=dict)


class RingyardFilter(filters.BaseHostFilter):
    """Claims a host in Ringyard, and passes it with a few others that Ringyard would take. It must come last."""

    def filter_all(self, filter_obj_list: Iterable[Any], spec_obj: Any) -> list[Any]:
        hosts = list(filter_obj_list)
        if not hosts or utils.request_is_rebuild(spec_obj):
            return hosts
        state, boot = _round(spec_obj), _boot(hosts, spec_obj)
        try:
            if boot.server not in state.chosen:  # Nova filters once more to find alternates.
                self._choose(boot, spec_obj, state)
        except NoHost as refusal:
            LOG.warning("Ringyard has no host for the server %s: %s", boot.server, refusal)
            return []
        except RingyardError as error:
            LOG.error("Cannot ask Ringyard about the server %s: %s", boot.server, error)
            return hosts if CONF.ringyard.on_error == "skip" else []
        allowed = {*state.allowed, *state.chosen.values()}
        return [host for host in hosts if host.nodename in allowed]

    def _choose(self, boot: Boot, spec_obj: Any, state: _Round) -> None:
        adviser = _adviser()
        if (request_id := spec_obj.get_scheduler_hint("ringyard_request")) and not boot.is_move:
            member = spec_obj.get_scheduler_hint("ringyard_member", "main")
            state.chosen[boot.server], state.allowed = adviser.seats(boot, str(request_id), str(member))
            return
        if not state.allowed:
            # Nova offers the next server only the hosts that passed for this one, and may want a host for each.
            state.allowed = adviser.rank(boot, spec_obj.num_instances + CONF.scheduler.max_attempts - 1)
        state.chosen[boot.server] = adviser.claim(boot)


class RingyardWeigher(weights.BaseHostWeigher):
    """Puts hosts in Ringyard's order. Without the filter it only advises: it claims nothing and bars nothing."""

    minval, maxval = 0.0, 1.0

    def weight_multiplier(self, host_state: Any) -> float:
        return float(CONF.ringyard.weight_multiplier)

    def weigh_objects(self, weighed_obj_list: Sequence[Any], weight_properties: Any) -> list[float]:
        hosts = [each.obj for each in weighed_obj_list]
        state, boot = _round(weight_properties), _boot(hosts, weight_properties)
        if boot.server in state.chosen:
            order = list(dict.fromkeys([state.chosen[boot.server], *state.allowed]))
        else:
            try:
                order = _adviser().rank(boot, CONF.scheduler.max_attempts)
            except RingyardError as error:
                LOG.warning("Ringyard has no advice for the server %s: %s", boot.server, error)
                order = []
        weight_of = {node: 1 / place for place, node in enumerate(order, start=1)}
        return [weight_of.get(host.nodename, 0.0) for host in hosts]

    def _weigh_object(self, obj: Any, weight_properties: Any) -> float:
        return self.weigh_objects([weights.WeighedHost(obj, 0.0)], weight_properties)[0]


@functools.cache
def _adviser() -> Adviser:
    """Made at first use, since Nova forks its workers after loading the filters."""
    settings = CONF.ringyard
    return Adviser(Client(settings.url, token=settings.token, timeout=settings.timeout), settings.platform)


def _round(spec_obj: Any) -> _Round:
    """It rides on the request, outside its fields, so Nova neither stores nor sends it."""
    state: _Round = vars(spec_obj).setdefault("_ringyard_round", _Round())
    return state


def _is_move(spec_obj: Any) -> bool:
    """Hints stay with a server for life, but name only its first place. Nova names a cell only for a move."""
    destination = spec_obj.requested_destination
    if destination is None:
        return False
    return bool(destination.allow_cross_cell_move) or ("cell" in destination and destination.cell is not None)


def _boot(hosts: Sequence[Any], spec_obj: Any) -> Boot:
    def offer(host: Any) -> Offer:
        candidate = host.allocation_candidates[0]["allocations"] if host.allocation_candidates else {}
        weighed = [weights.WeighedHost(host, 0.0)]
        scores = (each.weight_multiplier(host) * each.weigh_objects(weighed, spec_obj)[0] for each in _PREFERENCES)
        return offer_of(host.uuid, candidate, tuple(scores))

    # Nova skips a host without candidates, unless it is not using Placement at all.
    usable = [host for host in hosts if host.allocation_candidates] or hosts
    offers = {host.nodename: offer(host) for host in usable}
    return Boot(spec_obj.instance_uuid, CONF.ringyard.tenant or spec_obj.project_id, offers, _is_move(spec_obj))
