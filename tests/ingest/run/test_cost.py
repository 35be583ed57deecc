import json
import weakref

import pytest
import tiny
import torch

from neuroncat import NeuroncatError
from neuroncat.ingest import ingest
from neuroncat.ingest.model import devices
from neuroncat.ingest.progress import QUIET

GB = 10**9
GPU = torch.device("cuda:0")
LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14_336, "vocab_size": 128_256}
LLAMA_8B |= {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8}


class Admitted(Exception):
    pass


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Starts to ingest the Llama 3 8B shape on a GPU, as far as the moment when its weights would be read."""

    def admit(_):
        raise Admitted

    def run(gpu, host, **config):
        monkeypatch.setattr(devices, "free_bytes", lambda device: gpu() if device == GPU else host)
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | config))
        options = {"operands": "0-99", "template": "bare", "dtype": "bfloat16", "progress": QUIET}
        ingest(tmp_path, tmp_path / "c.duckdb", **options)

    tiny.tokenizer(whole_numbers=True).save_pretrained(tmp_path)
    monkeypatch.setattr(devices, "find_device", lambda _: GPU)
    monkeypatch.setattr("neuroncat.ingest.run.duration.flops", lambda *_: 6e14)
    monkeypatch.setattr("neuroncat.ingest.run.duration.bandwidth", lambda *_: 3e12)
    monkeypatch.setattr("neuroncat.ingest.model.loading.Source.load", admit)
    return run


def test_the_host_and_the_gpu_each_need_their_own_memory(attempt):
    with pytest.raises(NeuroncatError, match=r"needs \d+ MB of memory on the host, and 50 MB is free"):
        attempt(lambda: 80 * GB, GB // 20)
    with pytest.raises(Admitted):
        attempt(lambda: 80 * GB, GB)


def test_a_4_bit_model_fits_where_the_whole_one_does_not(attempt):
    """In bfloat16 the weights alone take 16 GB; in 4 bits, under 6."""
    with pytest.raises(NeuroncatError, match=r"needs 2\d\.\d GB of memory on cuda:0"):
        attempt(lambda: 15 * GB, GB)
    with pytest.raises(Admitted):
        attempt(
            lambda: 15 * GB, GB, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}
        )


def test_the_revision_before_is_let_go_first(attempt):
    before = torch.nn.Identity()
    before.hook = before.forward  # a cycle, as accelerate's hooks make
    alive = weakref.ref(before)
    holder = [before]
    del before

    def free():
        held = alive() is not None
        holder.clear()
        return GB if held else 80 * GB

    with pytest.raises(Admitted):
        attempt(free, GB)
