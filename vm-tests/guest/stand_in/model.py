"""The stand-in's jobs and nodes, and how its daemons talk to each other."""

from __future__ import annotations

import pickle
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

SERVER = "tg036"
MOM_PORTS = {"tg036": 15003, "tg037": 30003}


@dataclass
class Job:
    id: str
    user: str
    # As in `tg036:ppn=2+tg037:ppn=2`.
    nodes: str
    script: str
    name: str = "STDIN"
    account: str = ""
    arguments: str = ""
    interactive: bool = False
    exclusive: bool = False
    resources: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    output_directory: str = ""
    state: str = "Q"
    # One item for each of exec_host's entries.
    slots: list[tuple[str, list[int]]] = field(default_factory=list)
    start_count: int = 0
    exit_status: int | None = None
    comment: str | None = None
    restart_status: str | None = None

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(host for host, _ in self.slots))

    @property
    def exec_host(self) -> str:
        return "+".join(f"{host}/{ranges(slots)}" for host, slots in self.slots)

    @property
    def vnodes(self) -> list[str]:
        """The host of each slot, as in $PBS_NODEFILE."""
        return [host for host, slots in self.slots for _ in slots]

    def slots_on(self, host: str) -> list[int]:
        return sorted(slot for name, slots in self.slots if name == host for slot in slots)


@dataclass
class Node:
    name: str
    np: int = 1
    down: bool = False


class Refusal(Exception):
    """A client's exit status and message."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message


def ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def send(connection: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    connection.sendall(len(data).to_bytes(4, "big") + data)


def receive(connection: socket.socket) -> Any:
    size = int.from_bytes(connection.recv(4, socket.MSG_WAITALL), "big")
    return pickle.loads(connection.recv(size, socket.MSG_WAITALL))


def tell_mom(host: str, *request: object) -> socket.socket:
    connection = socket.create_connection((host, MOM_PORTS[host]))
    send(connection, request)
    return connection


def ask_mom(host: str, *request: object) -> Any:
    with tell_mom(host, *request) as connection:
        return receive(connection)
