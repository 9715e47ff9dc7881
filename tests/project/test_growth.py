"""The benchmark of growth runs, and measures memory. No time is checked."""

import subprocess
import sys
from pathlib import Path

import pytest

# In a process of its own, as it forks and changes torch's threads.
SCRIPT = """
from benchmarks import growth
growth.torch.set_num_threads(1)
growth.warm_up()
assert len(growth.tenfold(growth.Text(), growth.Images())) == 7
print(growth.table({"Text": growth.Text(4, 3, width=4), "Images": growth.Images(2, 2)}, 60))
growth.PATHS["known"] = lambda *_: growth.torch.ones(25_000_000).sum(), None
assert 0.95e8 < growth.measure(growth.Images(2, 2), "known", None, 60).peak < 1.3e8
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.release
def test_every_path_is_measured():
    pytest.importorskip("transformers")
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(" MB") == 10 + 8, result.stdout + result.stderr
