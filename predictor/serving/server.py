"""The server process: listeners, signals and the order of starting and stopping."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import uvicorn

from predictor.serving.http import HttpApp
from predictor.serving.rpc import GrpcService
from predictor.serving.service import Service
from predictor.serving.telemetry import JsonHandler, log

_MAX_CONNECTIONS = 2048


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

    @property
    def is_loopback(self) -> bool:
        return all(ipaddress.ip_address(address[4][0]).is_loopback for address in self.addresses())


class _Http(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They stop gRPC too, so they are ours to handle.


def serve(service: Service, network: Network) -> None:
    """Until SIGTERM or Ctrl-C, which let accepted requests finish. SIGHUP reloads the models."""
    logging.basicConfig(level=logging.WARNING, handlers=[JsonHandler()], format="%(message)s", force=True)
    config = uvicorn.Config(
        HttpApp(service),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=int(service.limits.seconds) + 1,
        ssl_certfile=network.certificate,
        ssl_keyfile=network.key,
        ssl_ca_certs=network.client_ca and str(network.client_ca),
        ssl_cert_reqs=ssl.CERT_REQUIRED if network.client_ca else ssl.CERT_NONE,
    )
    config.load()
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(_run(service, network, _Http(config)))


async def _run(service: Service, network: Network, http: _Http) -> None:
    family, *_, address = network.addresses()[0]
    listener = socket.create_server(address[:2], family=family, backlog=_MAX_CONNECTIONS)
    rpc, rpc_port = _grpc_server(service, network, str(address[0]))
    await rpc.start()
    loop, tasks, stopping = asyncio.get_running_loop(), set(), asyncio.Event()

    def reload() -> None:
        tasks.add(task := asyncio.create_task(service.load()))
        task.add_done_callback(tasks.discard)

    for name, action in {"SIGTERM": stopping.set, "SIGINT": stopping.set, "SIGHUP": reload}.items():
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_, action=action: loop.call_soon_threadsafe(action))
    serving, stop = asyncio.create_task(http.serve([listener])), asyncio.create_task(stopping.wait())
    log("listening", host=address[0], port=listener.getsockname()[1], grpc_port=rpc_port, tls=bool(network.certificate))
    try:
        await asyncio.wait([loading := asyncio.create_task(service.load()), stop], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()
            log("ready")
        await asyncio.wait([serving, stop], return_when=asyncio.FIRST_COMPLETED)
    finally:
        log("draining")
        service.is_draining = http.should_exit = True
        await asyncio.gather(serving, rpc.stop(service.limits.seconds))
        service.close()


def _grpc_server(service: Service, network: Network, host: str) -> tuple[grpc.aio.Server, int | None]:
    limits = service.limits
    options = [("grpc.max_receive_message_length", limits.body_bytes), ("grpc.so_reuseport", 0)]
    server = grpc.aio.server(
        handlers=[GrpcService(service).handler()], options=options, maximum_concurrent_rpcs=4 * limits.queue
    )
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
