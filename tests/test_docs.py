"""The README and the pages under docs/: examples run, links lead somewhere, and nothing public is left out."""

import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest
import typer.main

import tilewright as tw
from tilewright.cli import app

ROOT = Path(__file__).resolve().parent.parent
DOCS = sorted((ROOT / "docs").glob("*.md"))
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
every_page = pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS], ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def save_a_small_model(folder):
    """Of the pretrained one's architecture. transformers looks for a folder of that name before it downloads."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 3}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"word": 0, "start": 1, "end": 2}, "word"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@every_page
def test_the_examples_run(page, request, tmp_path, monkeypatch):
    """A page's examples share their variables, and run in order."""
    text, namespace = read(page), {"__name__": "__main__"}
    blocks = [block for block in FENCE.finditer(text) if block[1] == "python"]
    assert len(blocks) == text.count("```python"), "a block is indented or not closed, and would not be run"
    for runtime in ("opencl", "webgpu"):
        if any(f'"{runtime}' in block[2] for block in blocks):
            request.getfixturevalue(runtime)
    monkeypatch.chdir(tmp_path)
    if any(PRETRAINED in block[2] for block in blocks):
        monkeypatch.setitem(sys.modules, "kernels", None)  # transformers would take our kernels.py for that package.
        monkeypatch.setenv("USE_HUB_KERNELS", "NO")
        save_a_small_model(tmp_path / PRETRAINED)
    for block in blocks:
        # The padding makes a traceback show the page's own lines.
        exec(compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec"), namespace)


@every_page
def test_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in DOCS} <= set(links(ROOT / "README.md"))


def test_the_headline_chart_shows_the_readmes_figures():
    script = runpy.run_path(str(ROOT / "benchmarks" / "headline_chart.py"))
    drawn = re.findall(r">([\d.]+)× (\w+)</text>", read(script["CHART"]))
    assert drawn and drawn == [(ratio, peer) for _, _, ratio, peer in script["headlines"]()]


def test_every_public_name_is_documented():
    text = "\n".join(map(read, DOCS))
    names = [*tw.__all__, *(f"schedules.{name}" for name in tw.schedules.__all__)]
    names = [f"tw.{name}" for name in names]
    for package in map(importlib.import_module, ("tilewright.torch", "tilewright.dask")):
        names += [f"{package.__name__}.{name}" for name in package.__all__]
    assert not [name for name in names if not re.search(rf"\b{re.escape(name)}\b", text)]


def test_every_command_and_option_is_documented():
    text, commands = "\n".join(map(read, DOCS)), typer.main.get_command(app).commands
    options = {name for command in commands.values() for option in command.params for name in option.opts}
    words = [f"tilewright {name}" for name in commands] + [name for name in options if name.startswith("--")]
    assert not [word for word in words if not re.search(rf"{word}(?![\w-])", text)]
