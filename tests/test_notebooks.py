"""What a notebook shows."""

import re

import nbclient
import nbformat
import numpy
import pytest

import parallel_device as pdev
import parallel_device.numpy as np

CELLS = [
    "import parallel_device as pdev, parallel_device.numpy as np\n"
    "dev = pdev.ParallelDevice(2, backend=BACKEND, mesh={'rows': 2})\ndev",
    "x = np.arange(4e6, device=dev).reshape(4000, 1000)\nx",
    "pdev.shard(x, dev, 1)",
    "dev.run(lambda block: block.sum(axis=1), x.local)",
    "pdev.Variable(x, name='weights')",
    "with pdev.profile(dev) as report:\n    x[1:] -= x[:-1]\ndev.close()\nreport",
]


def run_notebook(backend):
    cells = [nbformat.v4.new_code_cell(cell.replace("BACKEND", repr(backend))) for cell in CELLS]
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=100)
    client.km = client.create_kernel_manager()
    client.km.transport = "ipc"
    return [cell.outputs[-1]["data"]["text/html"] for cell in client.execute().cells]


@pytest.mark.slow
def test_through_a_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *cards, profile = run_notebook("threads")
    assert [card.count("<rect") for card in cards] == [2] * 5
    assert "(4000, 1000)" in cards[1] and "3.999999e+06" in cards[1] and "weights" in cards[4]
    assert "<img" in profile and "all_to_all" in profile


@pytest.mark.filterwarnings("error")
def test_the_picture_says_who_holds_what_and_the_array_is_not_fetched(devices):
    dev = devices("threads", 4, mesh={"data": 2, "model": 2})
    page = np.ones((3, 1000, 1000), device=dev).reshard(pdev.P(None, None, "model"))._repr_html_()
    assert re.findall("<title>(.*?)</title>", page) == ["rank 0, rank 2", "rank 1, rank 3"]
    assert len(page) < 3000


def test_users_text_stays_text():
    evil = "<script>"
    with pdev.ParallelDevice(2, mesh={evil: 2}) as dev:
        words = pdev.shard(numpy.array([evil] * 2), dev)
        shown = dev, words, words.local, np.asarray(words)
        for each in (*shown, pdev.Variable(words, name=evil)):
            assert "&lt;script&gt;" in each._repr_html_() and evil not in each._repr_html_()
