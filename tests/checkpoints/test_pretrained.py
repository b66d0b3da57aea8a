"""Downloads from a mock of the Hugging Face hub, on the loopback interface."""

import functools
import hashlib
import http.server
import json
import threading
import zlib
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

import proposal_jax as pj
from proposal_jax.checkpoints import pretrained
from proposal_jax.checkpoints.pretrained import read_backbone_weights
from proposal_jax.networks.backbones.registry import BACKBONES, PretrainedWeights

FILE_NAME = "model.safetensors"
PINNED_COMMIT = "a" * 40
LATER_COMMIT = "b" * 40
BIAS = np.array([1, 2], np.float32)
WEIGHT = np.arange(54, dtype=np.float32).reshape(2, 3, 3, 3)
CONTENT = safetensors.numpy.save({"conv.bias": BIAS, "conv.weight": WEIGHT})
OTHER_CONTENT = safetensors.numpy.save({"conv.bias": BIAS + 1, "conv.weight": WEIGHT})
SOURCE = PretrainedWeights(
    "owner/model", PINNED_COMMIT, 1, zlib.crc32(BIAS.tobytes() + WEIGHT.tobytes())
)
DAMAGED_CONTENTS = {
    "empty": b"",
    "truncated": CONTENT[:-10],
    "changed_value": CONTENT[:-1] + b"\0",
    "changed_name": CONTENT.replace(b"conv.bias", b"conv.biat"),
}


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `/<owner>/<model>/resolve/<revision>/<file>` from the server's `contents`."""

    def do_HEAD(self):
        self.server.methods.append(self.command)
        revision = self.path.split("/")[-2]
        commit = self.server.main_commit if revision == "main" else revision
        content = self.server.contents.get(commit, b"")
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The mock server, with the client directed to it and to an empty cache."""
    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.contents = {PINNED_COMMIT: CONTENT, LATER_COMMIT: OTHER_CONTENT}
        server.main_commit = PINNED_COMMIT
        server.methods = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 30)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def cache_revision(hub, revision):
    """Downloads `revision` into the cache. Other programs usually download "main"."""
    path = huggingface_hub.hf_hub_download(SOURCE.repository, FILE_NAME, revision=revision)
    hub.methods.clear()
    return Path(path)


def load_weights(directory=None):
    return read_backbone_weights(SOURCE, {"conv": None}, directory)["conv"]


def assert_weights_load():
    weights = load_weights()
    np.testing.assert_array_equal(weights["bias"], BIAS)
    np.testing.assert_array_equal(weights["kernel"], np.einsum("oihw->hwio", WEIGHT))


def assert_one_download(hub):
    """The first load downloads the file, and the second sends no request."""
    assert_weights_load()
    assert hub.methods.count("GET") == 1
    hub.methods.clear()
    assert_weights_load()
    assert hub.methods == []


def test_backbone_weights_after_main_moved_downloads_pinned_revision(hub):
    hub.main_commit = LATER_COMMIT
    assert_one_download(hub)


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_backbone_weights_with_timeout_beyond_int32_milliseconds_downloads(hub, name, monkeypatch):
    monkeypatch.setattr(constants, name, 2**31)
    assert_one_download(hub)


def test_backbone_weights_with_other_weights_cached_as_main_downloads_pinned_revision(hub):
    hub.main_commit = LATER_COMMIT
    path = cache_revision(hub, "main")
    assert_one_download(hub)
    assert path.read_bytes() == OTHER_CONTENT


@pytest.mark.parametrize("damage", DAMAGED_CONTENTS)
@pytest.mark.parametrize("commit", [PINNED_COMMIT, LATER_COMMIT], ids=["pinned", "later"])
def test_backbone_weights_with_damaged_blob_downloads_again(hub, commit, damage):
    hub.main_commit = commit
    hub.contents[LATER_COMMIT] = CONTENT  # both commits share one blob
    cache_revision(hub, "main").write_bytes(DAMAGED_CONTENTS[damage])
    assert_one_download(hub)


@pytest.mark.parametrize("entry_type", ["file", "symlink"])
def test_backbone_weights_with_replaced_snapshot_entry_downloads_again(hub, entry_type, tmp_path):
    path = cache_revision(hub, PINNED_COMMIT)
    other_path = tmp_path / "other"
    other_path.write_bytes(OTHER_CONTENT)
    path.unlink()
    if entry_type == "symlink":
        path.symlink_to(other_path)
    else:
        path.write_bytes(OTHER_CONTENT)
    assert_one_download(hub)
    assert other_path.read_bytes() == OTHER_CONTENT


@pytest.mark.parametrize("commit", [PINNED_COMMIT, LATER_COMMIT], ids=["pinned", "later"])
def test_backbone_weights_cached_as_main_loads_without_requests(hub, commit):
    hub.main_commit = commit
    hub.contents[LATER_COMMIT] = CONTENT
    cache_revision(hub, "main")
    assert_weights_load()
    assert hub.methods == []


def test_backbone_weights_damaged_while_hub_fails_raises_then_recovers(hub):
    cache_revision(hub, PINNED_COMMIT).write_bytes(DAMAGED_CONTENTS["truncated"])
    del hub.contents[PINNED_COMMIT]
    with pytest.raises(pj.InputError, match=f"cached copy is damaged.*{PINNED_COMMIT}.*trunk_dir"):
        load_weights()
    hub.contents[PINNED_COMMIT] = CONTENT
    assert_one_download(hub)


def test_backbone_weights_with_wrong_content_on_hub_raises_after_one_retry(hub):
    hub.contents[PINNED_COMMIT] = OTHER_CONTENT
    with pytest.raises(pj.InputError, match="is damaged, or is not the file"):
        load_weights()
    assert hub.methods.count("GET") == 2


def test_backbone_weights_with_damaged_file_in_directory_keeps_it_and_raises(hub, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(OTHER_CONTENT)
    with pytest.raises(pj.InputError, match="is damaged, or is not the file"):
        load_weights(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == OTHER_CONTENT
    assert hub.methods == []


def test_backbone_weights_with_wrong_checksum_reports_actual_crc(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(CONTENT)
    with pytest.raises(pj.InputError, match=f"crc32 is 0x{SOURCE.crc32:08X}, but 0x00000000"):
        read_backbone_weights(SOURCE._replace(crc32=0), {"conv": None}, tmp_path)


def test_backbone_weights_with_bias_and_batch_norm_folds_both(tmp_path):
    tensors = {"conv.bias": BIAS, "conv.weight": WEIGHT}
    for name, value in {"bias": 1, "running_mean": 5, "running_var": 4, "weight": 6}.items():
        tensors[f"norm.{name}"] = np.full(2, value, np.float32)
    safetensors.numpy.save_file(tensors, tmp_path / FILE_NAME)
    checksum = zlib.crc32(b"".join(tensor.tobytes() for tensor in tensors.values()))
    weights = read_backbone_weights(SOURCE._replace(crc32=checksum), {"conv": "norm"}, tmp_path)
    np.testing.assert_allclose(weights["conv"]["bias"], (BIAS - 5) / 2 * 6 + 1, rtol=1e-5)
    expected_kernel = 3 * np.einsum("oihw->hwio", WEIGHT)
    np.testing.assert_allclose(weights["conv"]["kernel"], expected_kernel, rtol=1e-5)


@pytest.mark.parametrize("name", ["mobilenet_v3", "vgg16"])
def test_docs_for_backbone_of_shipped_model_link_pinned_revision(name):
    source = BACKBONES[name].weights
    page = (Path(__file__).parents[2] / "docs" / "maps.md").read_text("utf-8")
    assert f"{source.repository}/resolve/{source.revision}/{FILE_NAME}" in page


def test_layer_names_file_equals_traced_backbones():
    expected = {spec.module: pretrained.trace_layer_names(name) for name, spec in BACKBONES.items()}
    assert json.loads(pretrained.LAYER_NAMES_PATH.read_bytes()) == expected
