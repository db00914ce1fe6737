"""Plain against speculative decoding, with the target on a worker behind a slow loopback link."""

import argparse
import asyncio
import contextlib
import socket
import statistics
import threading
import time

import localspec
from localspec.bench.prompts import read_prompts
from localspec.bench.series import Ours, run_series
from localspec.bench.summary import OURS, PLAIN, decoding, ratio
from localspec.loading import hardware
from tests.support.processes import worker


class Relay:
    """Forwards connections to a port. Each direction adds half of `round_trip`, in seconds."""

    def __init__(self, port: int) -> None:
        self.round_trip = 0.0
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0), family=socket.AF_INET)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True).start()

    async def _serve(self) -> None:
        await (await asyncio.start_server(self._connect, sock=self._listener)).serve_forever()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        in_flight = asyncio.Queue[tuple[float, bytes]](maxsize=1024)

        async def deliver() -> None:
            while (packet := await in_flight.get())[1]:
                await asyncio.sleep(packet[0] - time.monotonic())
                writer.write(packet[1])
                await writer.drain()

        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            delivery, data = asyncio.create_task(deliver()), None
            while data != b"":
                data = await reader.read(1 << 18)
                await in_flight.put((time.monotonic() + self.round_trip / 2, data))
            await delivery


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    arguments = parser.parse_args()
    with worker(hardware.default_threads()) as address:
        relay = Relay(int(address.partition(":")[2]))
        with localspec.load(arguments.model, rpc=[relay.address]) as model:
            contenders = [
                Ours(PLAIN, model, {"temperature": 0, "speculation": "off"}),
                Ours(OURS, model, {"temperature": 0}),
            ]
            for milliseconds in (0, 5, 20):
                relay.round_trip = milliseconds / 1000
                trials = run_series(contenders, read_prompts()[::3], 48)
                plain, ours = (
                    statistics.geometric_mean(t.timings[name].tokens_per_second for t in trials)
                    for name in (PLAIN, OURS)
                )
                speedup = ratio(trials, OURS, PLAIN, decoding)
                print(f"{milliseconds} ms: {plain:.1f} and {ours:.1f} tok/s, {speedup}", flush=True)


if __name__ == "__main__":
    main()
