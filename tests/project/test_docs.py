import importlib.util
import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import generated_docs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    page: re.findall(r"```(python|sh run)(.*?)\n((?s:.)*?)```", page.read_text(encoding="utf-8")) for page in PAGES
}


@pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning_fabric")
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page]], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples share one namespace and one folder, and their own asserts check the results."""
    pytest.importorskip("tyro")
    from curvgan._cli.main import main

    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, options, example in EXAMPLES[page]:
        options = dict(word.split("=") for word in shlex.split(options))
        if "title" in options:
            assert len(example.splitlines()) <= 15
            Path(options["title"]).write_text(example, encoding="utf-8")
        if language != "python":
            for line in example.splitlines():
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
        elif importlib.util.find_spec(options.get("needs", "torch")):
            exec(compile(example, page.name, "exec"), namespace)
    assert "curvgan" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_generated_tables_are_current():
    for page, text in generated_docs.pages().items():
        assert page.read_text(encoding="utf-8") == text, "run python -m tests.helpers.generated_docs"
