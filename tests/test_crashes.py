import os
import subprocess
import sys
from pathlib import Path


def test_fifty_kills_and_a_full_disk_lose_nothing(model_folder, shared_catalog, tmp_path):
    script = Path(__file__).with_name("crashes.py")
    done = subprocess.run(
        [sys.executable, script, model_folder, shared_catalog.path, tmp_path],
        env=os.environ
        | {
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(tmp_path),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    killed, starved = map(int, done.stdout.split())
    assert killed >= 15  # a signal that comes after the end tests nothing
    assert starved >= 3
