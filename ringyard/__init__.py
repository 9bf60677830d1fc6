"""Ringyard's Python client. The names exported here are the public interface; all else is internal."""

from ringyard.client.asynchronous import AsyncClient
from ringyard.client.blocking import Client
from ringyard.client.bundles import Applied, Change, Probe, ProbeStatus
from ringyard.client.errors import ApiError, Refused, RingyardError, Unavailable
from ringyard.client.events import Event
from ringyard.client.explanations import (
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
from ringyard.client.job_replies import Job, LogPage, LogRead, Recovered, Work
from ringyard.client.ledgers import LedgerIdentity
from ringyard.client.move_replies import MovePlan, MoveStep, Stuck
from ringyard.client.policies import GateStatus, MeasuredHost, Policy, State
from ringyard.client.profiles import Profile, Usage
from ringyard.client.queue import Tenant
from ringyard.client.replies import Cluster, Host, Instance, Move, Pool, Replica, Request, Route, Victim

__all__ = [
    "ApiError",
    "Applied",
    "AsyncClient",
    "Capacity",
    "Cause",
    "Change",
    "Client",
    "Cluster",
    "Conflict",
    "Event",
    "Explanation",
    "GateStatus",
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
    "Move",
    "MovePlan",
    "MoveStep",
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
