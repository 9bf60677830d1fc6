"""Ringyard's Python client. The names exported here are the public interface; all else is internal."""

from ringyard.api.cluster import Cluster, Event, LedgerIdentity, Replica
from ringyard.api.explain import (
    Capacity,
    Cause,
    Conflict,
    Explanation,
    HostVerdict,
    MemberRoom,
    MemberVerdict,
    Plan,
    PolicyStep,
    Suggestion,
    Wish,
)
from ringyard.api.history import Account, Evictor, HistoryCoverage, HistoryGap, PastRequest, PastRun
from ringyard.api.hosts import Cordon, GpuCordon, Host, Pool
from ringyard.api.jobs import Job, LogPage, LogRead, Recovered, Work
from ringyard.api.moves import Breach, Misplaced, MovePlan, MoveStep, Stuck
from ringyard.api.policies import Applied, Change, GateStatus, MeasuredHost, Policy, Probe, ProbeStatus, State
from ringyard.api.profiles import Profile, Usage
from ringyard.api.replies import RingyardError
from ringyard.api.requests import Instance, Move, Request, Route, Victim
from ringyard.api.reservations import Overlap, Reservation, ReservedTime
from ringyard.api.tenants import Tenant
from ringyard.client.asynchronous import AsyncClient
from ringyard.client.blocking import Client
from ringyard.client.errors import ApiError, Refused, Unavailable

__all__ = [
    "Account",
    "ApiError",
    "Applied",
    "AsyncClient",
    "Breach",
    "Capacity",
    "Cause",
    "Change",
    "Client",
    "Cluster",
    "Conflict",
    "Cordon",
    "Event",
    "Evictor",
    "Explanation",
    "GateStatus",
    "GpuCordon",
    "HistoryCoverage",
    "HistoryGap",
    "Host",
    "HostVerdict",
    "Instance",
    "Job",
    "LedgerIdentity",
    "LogPage",
    "LogRead",
    "MeasuredHost",
    "MemberRoom",
    "MemberVerdict",
    "Misplaced",
    "Move",
    "MovePlan",
    "MoveStep",
    "Overlap",
    "PastRequest",
    "PastRun",
    "Plan",
    "Policy",
    "PolicyStep",
    "Pool",
    "Probe",
    "ProbeStatus",
    "Profile",
    "Recovered",
    "Refused",
    "Replica",
    "Request",
    "Reservation",
    "ReservedTime",
    "RingyardError",
    "Route",
    "State",
    "Stuck",
    "Suggestion",
    "Tenant",
    "Unavailable",
    "Usage",
    "Victim",
    "Wish",
    "Work",
]
