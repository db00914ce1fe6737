"""The worker: llama.cpp's RPC server, behind a front that tells the client that it is alive."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_void_p

from localspec.backend import devices, native, rpc
from localspec.backend.layout import Device
from localspec.backend.relay import BEAT, CHUNK, GREETING, INTERVAL, SIZE, receive, without_delay
from localspec.errors import LoadError

Address = tuple[str, int]


def lent_devices() -> list[Device]:
    return devices.gpus() or [devices.cpu()]


def serve(host: str, port: int, threads: int, ready: Callable[[], object]) -> None:
    """Serves this machine's devices until the process ends."""
    start = rpc.procedure(
        "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    )
    try:
        listener = socket.create_server((socket.gethostbyname(host), port))
    except (OSError, UnicodeError) as error:
        raise LoadError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from error
    with socket.create_server(("127.0.0.1", 0)) as spare:
        inner: Address = spare.getsockname()
    handles = [device.handle for device in lent_devices()]
    array = (c_void_p * len(handles))(*handles)
    # Neither call returns, so each gets a thread of its own and Ctrl+C still reaches this one.
    arguments = (f"{inner[0]}:{inner[1]}".encode(), None, threads, len(handles), array)
    server = threading.Thread(target=start, args=arguments, daemon=True)
    server.start()
    while server.is_alive() and not _listens(inner):
        server.join(0.02)
    if server.is_alive():
        threading.Thread(target=_front, args=(listener, inner), daemon=True).start()
        ready()
    while server.is_alive():
        server.join(0.5)
    raise LoadError(f"The worker stopped: {native.complaint()}. Start it again.")


def _listens(address: Address) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(address)


def _front(listener: socket.socket, inner: Address) -> None:
    while True:
        with contextlib.suppress(OSError), listener.accept()[0] as client:
            client.settimeout(rpc.ANSWER_SECONDS)
            if receive(client, len(GREETING)) == GREETING:
                seconds = max(10, *INTERVAL.unpack(receive(client, INTERVAL.size))) / 1000
                client.settimeout(None)
                client.sendall(GREETING)
                with socket.create_connection(inner) as server:
                    _join(without_delay(client), without_delay(server), seconds)


def _join(client: socket.socket, server: socket.socket, seconds: float) -> None:
    """Until either end leaves. Beats go between the replies, at any pause of `seconds`."""

    def requests() -> None:
        with contextlib.suppress(OSError):
            while data := client.recv(CHUNK):
                server.sendall(data)
        _hang_up(client, server)

    forwarding = threading.Thread(target=requests, daemon=True)
    forwarding.start()
    try:
        while True:
            header = BEAT
            if select.select([server], [], [], seconds)[0]:
                header = bytes(receive(server, SIZE.size))
            client.sendall(header)
            size = 0 if header == BEAT else SIZE.unpack(header)[0]
            for start in range(0, size, CHUNK):
                client.sendall(receive(server, min(size - start, CHUNK)))
    finally:
        _hang_up(client, server)
        forwarding.join()


def _hang_up(*ends: socket.socket) -> None:
    """Unlike closing, this wakes a thread that waits on them."""
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
