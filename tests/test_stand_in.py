import subprocess
import sys
from pathlib import Path


def test_everything_on_the_stand_in_gpu():
    tests = Path(__file__).with_name("on_the_stand_in.py")
    done = subprocess.run([sys.executable, "-m", "pytest", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
