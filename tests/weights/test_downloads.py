"""URLs and hf-hub: sources, from a server on loopback. Only a download that reads may stay in the cache."""

import hashlib
import http.server
import io
import os
import threading

import pytest
import torch

from mmgvt.errors import CheckpointError, DownloadError
from mmgvt.weights import read_checkpoint

COMMIT = 'a' * 40


def saved(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


GOOD = saved({'weight': torch.arange(1000.0)})
BAD = dict(
    cut=GOOD[:999],
    empty=b'',
    page=b'<html>Busy. Come back later.</html>',
    json=b'{"error": "too many requests"}',
    flipped=GOOD[:2000] + b'\xff' * 8 + GOOD[2008:],
)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` by the last part of the path, with the headers that a hub sends."""

    def do_HEAD(self):
        body = self.server.files.get(self.path.rpartition('/')[2])
        self.send_response(404 if body is None else 200)
        self.send_header('X-Repo-Commit', COMMIT)
        if body is None:
            self.send_header('X-Error-Code', 'EntryNotFound')
        self.send_header('ETag', '"one"')
        if self.path.endswith('chunks'):
            self.send_header('Transfer-Encoding', 'chunked')
        else:
            self.send_header('Content-Length', len(body or b''))
        self.end_headers()
        return body or b''

    def do_GET(self):
        self.server.downloads += 1
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    with http.server.HTTPServer(('127.0.0.1', 0), Handler) as server:
        server.files, server.downloads, server.url = {}, 0, f'http://127.0.0.1:{server.server_port}'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    constants = pytest.importorskip('huggingface_hub.constants')
    template = server.url + '/{repo_id}/resolve/{revision}/{filename}'
    settings = dict(ENDPOINT=server.url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path))
    settings.update(HF_HUB_OFFLINE=False, HF_HUB_DISABLE_TELEMETRY=True, HF_HUB_DISABLE_IMPLICIT_TOKEN=True)
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    return server


def reads_right(source):
    checkpoint = read_checkpoint(source)
    return torch.equal(checkpoint.get('state_dict', checkpoint)['weight'], torch.arange(1000.0))


@pytest.mark.parametrize('kind', [*BAD, 'unsafe', 'absent'])
def test_a_bad_download_is_not_cached(server, tmp_path, kind):
    url = f'{server.url}/model.pth'
    server.files['model.pth'] = {**BAD, 'unsafe': saved({'call': os.getcwd}), 'absent': None}[kind]
    with pytest.raises(CheckpointError if kind == 'unsafe' else DownloadError, match='model.pth'):
        read_checkpoint(url)
    assert not list((tmp_path / 'hub/checkpoints').iterdir())
    server.files['model.pth'] = GOOD
    assert reads_right(url) and reads_right(url)
    assert server.downloads == 2


def test_a_stream_that_breaks_off_is_a_download_error(server):
    server.files['chunks'] = b'fff\r\n' + GOOD[:99]
    with pytest.raises(DownloadError, match='Cannot download'):
        read_checkpoint(f'{server.url}/chunks')


@pytest.mark.parametrize('kind', ['good', *BAD])
def test_a_file_that_an_earlier_release_cached_is_replaced_only_if_bad(server, tmp_path, kind):
    url, server.files['model.pth'] = f'{server.url}/model.pth', GOOD
    cached = tmp_path / f'hub/checkpoints/mmgvt-{hashlib.sha256(url.encode()).hexdigest()[:16]}'
    cached.parent.mkdir(parents=True)
    cached.write_bytes(BAD.get(kind, GOOD))
    assert reads_right(url) and cached.read_bytes() == GOOD
    assert server.downloads == (kind != 'good')


@pytest.mark.parametrize('source', ['torchvision://swin_t', 'open-mmlab://swin', 'absent.pth'])
def test_other_sources_are_refused_by_name(source):
    with pytest.raises(CheckpointError, match=source):
        read_checkpoint(source)


@pytest.mark.parametrize('source', ['hf-hub:owner/name', f'hf_hub:owner/name@{COMMIT}'])
def test_a_repository_without_safetensors_loads_and_then_loads_offline(hub, monkeypatch, source):
    hub.files['pytorch_model.bin'] = GOOD
    assert reads_right(source)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    hub.files.clear()
    assert reads_right(source)


def test_safetensors_come_first(hub):
    hub.files['model.safetensors'] = pytest.importorskip('safetensors.torch').save({'weight': torch.arange(1000.0)})
    hub.files['pytorch_model.bin'] = saved({'weight': torch.zeros(1000)})
    assert reads_right('hf-hub:owner/name')


def test_a_repository_without_weights_or_with_code_is_refused(hub):
    with pytest.raises(DownloadError, match='model.safetensors or pytorch_model.bin'):
        read_checkpoint('hf-hub:owner/empty')
    hub.files['pytorch_model.bin'] = saved({'call': os.getcwd})
    with pytest.raises(CheckpointError, match='getcwd.*nothing was run'):
        read_checkpoint('hf-hub:owner/name')


@pytest.mark.parametrize('kind', ['cut', 'page', 'flipped'])
def test_a_bad_file_does_not_stay_in_the_hubs_cache(hub, tmp_path, kind):
    hub.files['pytorch_model.bin'] = BAD[kind]
    with pytest.raises(DownloadError, match='not kept'):
        read_checkpoint('hf-hub:owner/name')
    assert not list(tmp_path.glob('*/blobs/*'))
    hub.files['pytorch_model.bin'] = GOOD
    assert reads_right('hf-hub:owner/name')
    next(tmp_path.glob('*/blobs/*')).write_bytes(BAD[kind])
    assert reads_right('hf-hub:owner/name')
