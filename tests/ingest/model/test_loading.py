"""Models by hub name, from a stand-in for the hub on loopback."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from huggingface_hub import constants

from neuroncat import NeuroncatError
from neuroncat.ingest.model.loading import find_model
from neuroncat.ingest.model.repository import Files

COMMITS = {"main": "a" * 40, "step10": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves lab/tiny at two revisions, and refuses lab/gated. Returns a function that moves the hub's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, name, _, revision, _ = self.path.split("/", 5)
            self.body = f'{{"revision": "{revision}"}}'.encode()
            if self.path.endswith(".index.json"):
                self.body = (
                    b'{"weight_map": {"x": "1.safetensors", "y": "2.safetensors", "z": "1.safetensors"}}'
                )
            refusal = {
                "gated": (401, "GatedRepo"),
                "tiny": None if revision in (*COMMITS, *COMMITS.values()) else (404, "RevisionNotFound"),
            }
            status, code = refusal.get(name, (404, "RepoNotFound")) or (200, "")
            self.send_response(status)
            headers = {
                "X-Error-Code": code,
                "X-Repo-Commit": COMMITS.get(revision, revision),
                "Content-Length": len(self.body),
            }
            for key, value in (headers | {"ETag": hashlib.sha1(self.body).hexdigest()}).items():
                self.send_header(key, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

    def point_at(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_at(server.server_port)
        yield point_at
        server.shutdown()


def test_a_revision_is_known_by_its_commit(hub):
    assert {at: Files.find("lab/tiny", at, "config.json").fingerprint for at in COMMITS} == COMMITS


def test_every_shard_is_downloaded_with_no_bar_of_the_hubs(hub, capsys):
    files = Files.find("lab/tiny", None, "config.json")
    capsys.readouterr()
    assert files.has_weights("model.safetensors")
    assert sorted(path.name for path in files.folder.glob("*.safetensors")) == [
        "1.safetensors",
        "2.safetensors",
    ]
    assert "%|" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("lab/gated", None, "is gated"),
        ("lab/nothing", None, "neither a folder nor on the hub"),
        ("./no/such/folder", None, "neither a folder nor on the hub"),
        ("lab/tiny", "step99", "has no revision 'step99'"),
    ],
)
def test_a_model_that_cannot_be_had_is_named(hub, name, revision, cause):
    with pytest.raises(NeuroncatError, match=cause):
        find_model(name, revision=revision)


def test_without_a_network_only_downloaded_models_are_found(hub):
    Files.find("lab/tiny", None, "config.json")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub(closed.getsockname()[1])
        assert Files.find("lab/tiny", None, "config.json").commit == COMMITS["main"]
        with pytest.raises(NeuroncatError, match="is not downloaded"):
            Files.find("lab/other", None, "config.json")


def test_one_ingest_takes_several_revisions(tmp_path, monkeypatch, command):
    repository = tmp_path / "models--lab--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (revision, commit) in enumerate(COMMITS.items()):
        tiny.save(repository / "snapshots" / commit, tiny.model(seed=seed))
        (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    db = ("--db", tmp_path / "c.duckdb")
    assert (
        command(
            "ingest", "lab/tiny", "--revision", "step10,main", "--operands", "0-4", "--template", "bare", *db
        )[0]
        == 0
    )
    query = (
        "SELECT run, revision, weights, count(DISTINCT sum(effect)) OVER () AS n"
        " FROM runs JOIN neurons USING (run) GROUP BY 1, 2, 3 ORDER BY 1"
    )
    assert command("sql", query, "--format", "csv", *db)[1].split()[1:] == [
        f"tiny-{revision}-add,{revision},{commit},2" for revision, commit in COMMITS.items()
    ]


def test_a_folders_own_code_is_never_run(tmp_path):
    tiny.save(tmp_path, tiny.model())
    (tmp_path / "theirs.py").write_text("raise SystemExit('ran')")
    (tmp_path / "config.json").write_text(
        '{"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}'
    )
    with pytest.raises(NeuroncatError, match="custom code"):
        find_model(tmp_path)
