"""The server process: listeners, signals and the order of starting and stopping."""

from __future__ import annotations

import asyncio
import ctypes
import ipaddress
import logging
import os
import signal
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from predictor.serving.connections import HttpServer
from predictor.serving.protocol import GREETING_SECONDS, IDLE_CONNECTION_SECONDS
from predictor.serving.rpc import GrpcService
from predictor.serving.rpc_calls import MAX_CALLS
from predictor.serving.service import Service
from predictor.serving.telemetry import JsonHandler, log

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

_MAX_CONNECTIONS = 1024
_TURN_SECONDS = 0.001  # Each step of a small request waits this long for every thread that decodes a large one.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


@dataclass(frozen=True)
class Network:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None  # None: the next port, if it is free.
    certificate: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None  # Clients must then show a certificate that it signed.

    def addresses(self) -> list[Any]:
        return socket.getaddrinfo(self.host or None, self.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)

    def tls(self) -> ssl.SSLContext | None:
        if not self.certificate:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED if self.client_ca else ssl.CERT_NONE
        context.load_cert_chain(self.certificate, self.key)
        return context

    @property
    def is_loopback(self) -> bool:
        return all(ipaddress.ip_address(address[4][0]).is_loopback for address in self.addresses())


def serve(service: Service, network: Network) -> None:
    """Until SIGTERM or Ctrl-C, which let accepted requests finish. SIGHUP reloads the models that have changed."""
    logging.basicConfig(level=logging.WARNING, handlers=[JsonHandler()], format="%(message)s", force=True)
    _return_large_buffers()
    sys.setswitchinterval(_TURN_SECONDS)
    run(_run(service, network))


def _return_large_buffers() -> None:
    """glibc learns to keep 64 MB of freed memory for each thread that has handled a large request. This caps it."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)


async def _run(service: Service, network: Network) -> None:
    loop, stopping, reloading = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    # Connections must leave file descriptors for everything else.
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 8 * _MAX_CONNECTIONS
    family, *_, address = network.addresses()[0]
    tls, http = network.tls(), HttpServer(service, min(_MAX_CONNECTIONS, files // 2))
    listener = await loop.create_server(
        http,
        sock=socket.create_server(address[:2], family=family),
        backlog=2 * _MAX_CONNECTIONS,
        ssl=tls,
        ssl_handshake_timeout=GREETING_SECONDS if tls else None,
    )
    rpc, rpc_port = _grpc_server(service, network, str(address[0]), min(4 * _MAX_CONNECTIONS, files // 4))
    rpc.start()
    for name, event in {"SIGTERM": stopping, "SIGINT": stopping, "SIGHUP": reloading}.items():
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_, event=event: loop.call_soon_threadsafe(event.set))
    log("listening", host=address[0], port=listener.sockets[0].getsockname()[1], grpc_port=rpc_port, tls=bool(tls))
    tasks = [asyncio.create_task(_keep_loaded(service, reloading)), asyncio.create_task(stopping.wait())]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        log("draining")
        listener.close()
        await asyncio.gather(service.drain(), asyncio.to_thread(rpc.stop(service.limits.seconds).wait))
        http.pre_shutdown()
        await http.shutdown(1)
        for model in service.models:
            model.scheduler.retire()


async def _keep_loaded(service: Service, reloading: asyncio.Event) -> None:
    await service.models.start(may_be_empty=service.model_control)
    log("ready")
    while await reloading.wait():
        reloading.clear()
        await service.models.reload()


def _grpc_server(service: Service, network: Network, host: str, connections: int) -> tuple[grpc.Server, int | None]:
    options = {
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": service.limits.body_bytes,
        "grpc.max_allowed_incoming_connections": connections,
        "grpc.max_concurrent_streams": MAX_CALLS,
        "grpc.server_handshake_timeout_ms": 1000 * GREETING_SECONDS,
        "grpc.max_connection_idle_ms": 1000 * IDLE_CONNECTION_SECONDS,
        "grpc.keepalive_time_ms": 1000 * IDLE_CONNECTION_SECONDS,
    }
    threads, handlers = ThreadPoolExecutor(MAX_CALLS, "paddle-ort gRPC"), GrpcService(service).handlers()
    server = grpc.server(threads, handlers, options=list(options.items()), maximum_concurrent_rpcs=MAX_CALLS)
    port = (network.port and network.port + 1) if network.grpc_port is None else network.grpc_port
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if not network.certificate:
            return server, server.add_insecure_port(target)
        pair = (network.key or network.certificate).read_bytes(), network.certificate.read_bytes()
        authority = network.client_ca and network.client_ca.read_bytes()
        return server, server.add_secure_port(target, grpc.ssl_server_credentials([pair], authority, bool(authority)))
    except RuntimeError:
        if network.grpc_port is not None:
            raise OSError(f"gRPC cannot listen on {target}. Choose another --grpc-port.") from None
        log("gRPC is off", "warning", reason=f"{target} is taken; choose a --grpc-port")
        return server, None
