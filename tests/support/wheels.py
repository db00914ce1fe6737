"""Small stand-ins for the binding's wheels, and an index of them on loopback."""

import contextlib
import functools
import hashlib
import http.server
import threading
import zipfile
from pathlib import Path

import llama_cpp

from scripts import source

NAME = f"llama_cpp_python-{source.binding_version()}"
_REAL = Path(llama_cpp.__file__).parent
WORKS = f"__path__ = [{str(_REAL)!a}]\n{(_REAL / '__init__.py').read_text('utf-8')}"
ILLEGAL = "import signal; signal.raise_signal(signal.SIGILL)"
HANGS = "import time; time.sleep(600)"


def fake_wheel(folder, code):
    """Its package is `code`. `WORKS` hands over to the real binding."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{NAME}-py3-none-any.whl"
    version = source.binding_version()
    files = {
        "llama_cpp/__init__.py": code,
        f"{NAME}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: llama_cpp_python\nVersion: {version}\n"
        ),
        f"{NAME}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{NAME}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return path


class Index:
    """`asked` has the first part of each path that was requested, once."""

    def __init__(self, folder):
        self.folder, self.url, self.asked = folder, "", []

    def list(self, variant, file):
        """`file` lies in the folder."""
        page = self.folder / variant / "llama-cpp-python/index.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        link = f"/{file.relative_to(self.folder)}#sha256={digest}"
        page.write_text(f'<!DOCTYPE html><a href="{link}">{file.name}</a>')
        return file

    def offer(self, variant, code):
        return self.list(variant, fake_wheel(self.folder / variant, code))


@contextlib.contextmanager
def serving(folder):
    index = Index(folder)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            if (variant := self.path.split("/")[1]) not in index.asked:
                index.asked.append(variant)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        index.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield index
        finally:
            server.shutdown()
