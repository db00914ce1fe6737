import ctypes

from localspec.backend import native


class WithoutTheCpuBackEnd(ctypes.CDLL):
    """A build that loads its back ends as it runs is not linked to them."""

    def __getattr__(self, name):
        if name.startswith("ggml_threadpool_"):
            raise AttributeError(name)
        return super().__getattr__(name)


def test_a_model_loads_where_the_cpu_back_end_is_out_of_reach(load, files, monkeypatch):
    libraries = [WithoutTheCpuBackEnd(library._name) for library in native._libraries()]
    monkeypatch.setattr(native, "_libraries", lambda: libraries)
    assert load(files["target"]).complete("Hello", max_tokens=5, seed=1).text()
