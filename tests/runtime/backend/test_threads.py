import ctypes

from localspec.backend import native


class WithoutTheCpuBackEnd(ctypes.CDLL):
    """On Windows, a look-up in one library does not reach those that it depends on."""

    def __getattr__(self, name):
        if name.startswith("ggml_threadpool_"):
            raise AttributeError(name)
        return super().__getattr__(name)


def test_a_model_loads_where_the_cpu_back_end_is_out_of_reach(load, files, monkeypatch):
    libraries = [WithoutTheCpuBackEnd(library._name) for library in native._libraries()]
    monkeypatch.setattr(native, "_libraries", lambda: libraries)
    assert load(files["target"]).complete("Hello", max_tokens=5, seed=1).text()
