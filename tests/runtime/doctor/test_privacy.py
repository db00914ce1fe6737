"""These tests show what the redactor takes out of a message, and what it leaves."""

import pytest

from localspec.doctor.privacy import Redactor

REDACTOR = Redactor(
    [r"C:\Users\Zoë O'Hara", "/home/zoe", "/"],
    {"zoe": "<user>", "Zoë": "<user>", "moonbase": "<host>"},
    {"AMD64": "<value>", "p4ss/w0rd: x": "<value>", "path": "<value>"},
)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (r"cannot open C:\Users\Zoë O'Hara\My Taxes\a.bin: denied", "cannot open <path>: denied"),
        (r"[WinError 5] 'c:\\users\\zoë o'hara\\Taxes'", "[WinError 5] '<path>"),
        ("C:/Users/ZOEOHA~1/AppData/Local", "<path>"),
        (r"at \\nas\family share\a", "at <path>"),
        (r'File "D:\Secret plan\.venv\a\job.py", line 3', 'File "<path>/job.py", line 3'),
        ("/home/zoe/my work/ggml.c:12: assert", "<path>/ggml.c:12: assert"),
        ("(/Volumes/Big Disk/libggml.dylib not found)", "(<path>/libggml.dylib not found)"),
        ("path=/mnt/secret", "<value>=<path>"),
        ("in ~/secret/plan", "in <path>"),
        ("in ../secret/plan", "in <path>"),
        ("Zoe's GPU at zoe_1 on MOONBASE.local", "<user>'s GPU at <user>_1 on <host>.local"),
        ("diary-7B.Q4_K_M.gguf or doctor-dense.gguf", "<model> or doctor-dense.gguf"),
        ("via https://a:b@proxy.example/x now", "via <address> now"),
        (
            "to 192.0.2.7:50052, 2001:db8::7:1 or a@b.example",
            "to <address>, <address> or <address>",
        ),
        ("GPU-0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f", "GPU-<key>"),
        ("token hf_" + "aB3" * 11, "token <key>"),
        ("with p4ss/w0rd: x.", "with <value>."),
    ],
)
def test_what_is_private_goes(text, left):
    assert REDACTOR.message(text) == left


@pytest.mark.parametrize(
    "text",
    [
        "ggml_vulkan: 0 = Intel(R) Arc(TM) | uma: 1 | fp16: 1 | warp size: 32",
        "offloaded 3/5 layers at 12.5 tokens/s, K/V (f16): 1.00 / 2.00 MiB",
        "CUDA error: out of memory, driver 580.65.06, vk::Device::allocateMemory, zoetrope",
    ],
)
def test_what_explains_a_fault_stays(text):
    assert REDACTOR.message(text) == text


def test_a_fact_loses_only_names():
    assert REDACTOR.fact("Windows, AMD64, Zoë's GPU") == "Windows, AMD64, <user>'s GPU"
