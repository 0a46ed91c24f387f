"""Progress with the time left, and a result as a notebook shows it."""

import io
import subprocess
import sys
import threading
from types import SimpleNamespace

import torch

import etx
from etx.job.recorder import Recorder
from etx.progress import display, screens
from etx.progress.pace import Pace

MARKUP = "<img src=x onerror=alert(1)> [bold]"


def described(*moments):
    """Each is the time, the step and how much of ten parts is done."""
    times = iter(moment[0] for moment in moments)
    pace = Pace(lambda: next(times))
    return [pace.describe(step, done, 10) for _, step, done in moments]


def test_the_time_left_follows_the_rate_however_slow():
    assert described((0, "Fit", 0), (10, "Fit", 2), (13, "Fit", 2), (300, "Fit", 3), (301, "Fit", 10)) == [
        "Fit, 0 of 10",
        "Fit, 2 of 10, about 40 s left",
        "Fit, 2 of 10, about 40 s left",
        "Fit, 3 of 10, about 12 min left",
        "Fit, 10 of 10",
    ]


def test_a_quick_step_does_not_import_rich():
    script = "import etx, sys; etx.Progress(print).advance('Fit', 1, 4); print('rich' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Fit, 1 of 4\nFalse\n"


def test_another_step_or_round_does_not_inherit_the_rate():
    lines = described((0, "A", 0), (90, "A", 9), (91, "B", 9), (92, "B", 1), (94, "B", 2))
    assert lines[2:] == ["B, 9 of 10", "B, 1 of 10", "B, 2 of 10, about 16 s left"]


def test_a_callback_gets_one_string():
    lines = []
    Recorder(False, False, lines.append).advance("Fit", 1, 4)
    etx.Progress(lines.append).advance("Fit", 1, 4, "conv")
    assert lines == ["Fit, 1 of 4", "Fit, 1 of 4 (conv)"]


def test_a_log_gets_few_lines():
    log = screens.Log(stream := io.StringIO())
    for seconds, text in [(0, "Quick"), (1, "Fit, 1"), (5, "Fit, 2"), (6, "Fit, 3"), (40, "Fit, 4"), (99, "Fit, 4")]:
        log(text, seconds)
    assert stream.getvalue().splitlines() == ["Fit, 2...", "Fit, 4..."]


def test_a_terminal_shows_the_line_as_text(monkeypatch):
    drawn = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if MARKUP in text:
                drawn.set()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    with etx.Progress(stream := Terminal()) as progress:
        progress(f"{MARKUP}\x1b]0;title")
        assert drawn.wait(60)
    assert "\x1b]0;" not in stream.getvalue()
    assert "\x1b[?25h" in stream.getvalue()  # The cursor is back.


def test_a_notebook_shows_one_escaped_line_and_clears_it(monkeypatch):
    shown, drawn = [], threading.Event()

    def show(bundle, raw, display_id):
        shown.append(bundle)
        drawn.set()
        return SimpleNamespace(update=lambda bundle, raw: shown.append(bundle))

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=show))
    monkeypatch.setattr(display, "_QUIET_SECONDS", 0)
    with etx.Progress() as progress:
        progress(MARKUP)
        assert drawn.wait(60)
    assert "&lt;img" in shown[0]["text/html"]
    assert "<img" not in shown[0]["text/html"]
    assert shown[-1] == {"text/plain": "", "text/html": ""}


def test_a_result_displays_as_its_summary():
    result = etx.export(torch.nn.ReLU(), (torch.randn(4),), etx.ExportRecipe(name=MARKUP))
    bundle = result._repr_mimebundle_()
    assert MARKUP in bundle["text/plain"]
    assert "verification  passed" in bundle["text/html"]
    assert "<img" not in bundle["text/html"]
