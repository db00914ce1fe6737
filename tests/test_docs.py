"""The docs' examples run, and their links and tables agree with the product."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from localspec.options import LoadOptions, RequestOptions
from localspec.server.app import ROUTES
from localspec.settings.reader import read_defaults
from localspec_registry.library import catalog, index
from localspec_tui.chat.commands import COMMANDS
from localspec_tui.cli.commands import COMMANDS as SHELL_COMMANDS
from tests.support.processes import started

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def page(name):
    return PAGES[ROOT / "docs" / name]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.fixture
def starter(smollm2):
    """The 360M model stands in for the starter pair's target."""
    for name, path in zip(("smollm2:1.7b-q4_k_m", "smollm2:135m-q8_0"), smollm2, strict=True):
        index.add(name, path, "imported")


@pytest.mark.slow
@pytest.mark.usefixtures("starter")
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=path.name)
        for path, text in PAGES.items()
        for code in blocks(text, "python")
    ],
)
def test_a_python_example_runs(code):
    if "127.0.0.1:8080" not in code:
        assert run_python(code)
        return
    with started("serve", "smollm2", "--port", 0) as server:
        url = server.stderr.readline().split()[-1].decode()
        assert run_python(code.replace("http://127.0.0.1:8080/v1", url))


def test_the_settings_example_is_valid(tmp_path):
    [example] = blocks(page("chat.md"), "toml")
    (tmp_path / "settings.toml").write_text(example)
    assert read_defaults(tmp_path / "settings.toml").load["context"] == 8192


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("chat.md", [f"/{command}" for command in COMMANDS]),
        ("api.md", [*RequestOptions.__annotations__, *LoadOptions.__annotations__]),
        ("models.md", [entry.family for entry in catalog.entries()]),
    ],
)
def test_nothing_is_undocumented(name, words):
    assert [word for word in words if f"`{word}" not in page(name)] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[path]):
        target = (path.parent / file).resolve() if file else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            plain = [re.sub(r"[^\w -]", "", heading).lower() for heading in headings]
            assert anchor in [heading.replace(" ", "-") for heading in plain]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[ROOT / "README.md"], re.MULTILINE)
    assert sorted(ROOT / name for name in listed) == sorted(ROOT.glob("docs/*.md"))


def test_the_readme_repeats_the_measured_speeds():
    speeds = re.findall(r"\| (\d+\.\d) (?=\|)", PAGES[ROOT / "README.md"])
    assert speeds
    assert [speed for speed in speeds if f"| {speed} |" not in page("performance.md")] == []


def test_every_command_is_shown():
    manual = "".join(PAGES.values())
    assert [name for name in SHELL_COMMANDS if f"localspec {name}" not in manual] == []


def test_every_route_is_listed():
    """One path for each is enough, as the others are its aliases."""
    listed = set(re.findall(r"(/[\w/]+)`", page("server.md").replace("/ID`", "/`")))
    served = {route.split()[1].partition("{")[0]: handler for route, handler in ROUTES.items()}
    assert {served[path] for path in listed & served.keys()} == set(ROUTES.values())


def test_the_files_that_contributors_are_sent_to_exist():
    paths = re.findall(r"`((?:localspec|tests|tui|model_registry)/\S*)`", page("contributing.md"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
