"""The command that checks a GPU before its results are trusted."""

from typing import Annotated

from typer import Option, Typer

from neuroncat.app.commands.options import Device
from neuroncat.catalog.errors import NeuroncatError

commands = Typer()


@commands.command()
def check_device(
    device: Device = None,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
) -> None:
    """Check a GPU's results against the CPU's, and time it.

    It uses a small random model.
    """
    from neuroncat.ingest.device_check import check_device

    check = check_device(device, dtype)
    print(check)
    if check.failed:
        raise NeuroncatError(
            f"{check.device} in {check.dtype} differs from the CPU in: {', '.join(check.failed)}"
        )
