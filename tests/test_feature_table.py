"""The table of features in docs/development.md names only tests that CI runs."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_feature_has_a_test_that_exists_and_is_not_marked_slow():
    section = (ROOT / "docs" / "development.md").read_text().partition("\n## Each feature's test\n")[2]
    rows = [line for line in section.splitlines() if line.startswith("| ")][1:]
    named = {re.fullmatch(r"\| .+ \| `(\S+::test_\S+)` \|", row)[1] for row in rows}
    assert named
    # pytest's settings leave out the slow tests here as they do in CI.
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *sorted({name.split("::")[0] for name in named})]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    collected = {form for line in done.stdout.splitlines() for form in (line, line.partition("[")[0])}
    assert named - collected == set()
