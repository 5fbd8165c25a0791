"""Checkpoints at fsspec URLs: in memory, and on an HTTP server on the loopback interface."""

import errno
import itertools
import os
import threading
import traceback
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFile
from optional_packages import safetensors

import abstract_api as ab
from abstract_api._checkpoints.storage import remote
from abstract_api._cli import main
from abstract_api.errors import FormatError, UnsupportedError

SIZE = 2**18
TREE = {name: np.arange(SIZE // 4, dtype=np.int32) + n for n, name in enumerate("abcd")}
# fsspec leaves it to the collector to close the file that it maps.
uses_block_cache = pytest.mark.filterwarnings("ignore::ResourceWarning:fsspec.caching")
FORKED_READER = """
import os, signal, sys, warnings
import abstract_api as ab

warnings.simplefilter("ignore")  # fsspec has a thread, and leaves its session open in the child.
reader = ab.CheckpointReader(sys.argv[1])
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(reader.read("c")[0].item())
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
assert reader.read("d")[0].item() == 3
"""


class Files(BaseHTTPRequestHandler):
    """Serves a folder with range requests, and counts the bytes."""

    def do_HEAD(self):
        self.respond()

    def do_GET(self):
        data = self.respond()
        if len(data) > 1000 and next(self.server.cuts, False):
            data = data[: len(data) // 2]
        self.server.served += len(data)
        self.wfile.write(data)

    def respond(self):
        server = self.server
        file = server.folder / unquote(urlsplit(self.path).path).lstrip("/")
        server.requests.append(self.command)
        status = server.failure or next(server.failures, None)
        status = status or (200 if file.is_file() else server.absent)
        if server.token != self.headers["Authorization"]:
            status = 401
        data, extra = file.read_bytes() if status == 200 else b"", {}
        if data and server.ranges and self.headers["Range"]:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            extra = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
            status, data = 206, data[first : last + 1]
        if server.validator and file.is_file():
            extra[server.validator] = f'"{zlib.crc32(file.read_bytes())}"'
        self.send_response(status)
        for header in {"Content-Length": len(data), **extra}.items():
            self.send_header(*header)
        self.end_headers()
        return data

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.folder, server.url = tmp_path, f"http://127.0.0.1:{server.server_port}"
        server.served, server.ranges, server.failure, server.token = 0, True, None, None
        server.validator, server.absent, server.requests = None, 404, []
        server.failures = server.cuts = iter(())
        ab.save(tmp_path / "single", TREE)
        ab.save(tmp_path / "sharded", TREE, max_shard_bytes=2 * SIZE)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES", [0] * len(remote._PAUSES))


@pytest.fixture
def block_cache(tmp_path):
    return {"blockcache": {"cache_storage": str(tmp_path / "cache")}, "http": {"block_size": 2**14}}


@pytest.fixture
def memory():
    system = fsspec.filesystem("memory")
    system.pipe("/runs/notes.txt", b"mine")
    yield system
    system.rm("/runs", recursive=True)


def assert_whole(loaded):
    assert loaded.keys() == TREE.keys()
    for name, x in TREE.items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), x)


@pytest.mark.parametrize(
    "path",
    [
        "single",
        "single/model.safetensors",
        "single/model.safetensors?download=true",
        "sharded/",
        "sharded/model.safetensors",
        "sharded/model.safetensors.index.json?download=true",
    ],
)
def test_a_load_fetches_each_byte_once(server, path):
    assert_whole(ab.load(f"{server.url}/{path}"))
    assert 4 * SIZE < server.served < 4 * SIZE + 1000


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_the_reader_fetches_only_what_it_is_asked_for(server, device, kind):
    with ab.CheckpointReader(f"{server.url}/{kind}") as reader:
        assert list(reader.specs) == list("abcd")
        headers = server.served
        np.testing.assert_array_equal(np.asarray(reader.read("c")), TREE["c"])
    assert headers < 1000
    assert server.served == headers + SIZE


@pytest.mark.parametrize("kind", ["single", "sharded"])
@uses_block_cache
def test_the_block_cache_fetches_nothing_twice(server, block_cache, kind):
    url = f"blockcache::{server.url}/{kind}"
    with ab.CheckpointReader(url, storage_options=block_cache) as reader:
        reader.read("b")
    assert SIZE < server.served < SIZE + 5 * 2**14
    stored = sum(file.stat().st_size for file in (server.folder / kind).iterdir())
    for _ in range(2):
        assert_whole(ab.load(url, storage_options=block_cache))
        assert server.served == stored


@uses_block_cache
def test_a_failed_request_does_not_spoil_the_block_cache(server, block_cache):
    url = f"blockcache::{server.url}/single"
    with ab.CheckpointReader(url, storage_options=block_cache) as reader:
        server.failure = 503
        with pytest.raises(OSError, match=r"cannot read.*model\.safetensors"):
            reader.read("b")
    server.failure = None
    assert_whole(ab.load(url, storage_options=block_cache))


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
@pytest.mark.parametrize("cache", ["blockcache", "simplecache", "filecache"])
@pytest.mark.parametrize(("kind", "limit"), [("single", None), ("sharded", 2 * SIZE)])
@uses_block_cache
def test_a_cache_fetches_a_replaced_checkpoint_afresh(
    server, block_cache, validator, cache, kind, limit
):
    server.validator, url = validator, f"{cache}::{server.url}/{kind}"
    options = {cache: block_cache["blockcache"], "http": block_cache["http"]}
    ab.save(server.folder / kind, {name: -x for name, x in TREE.items()}, max_shard_bytes=limit)
    with ab.CheckpointReader(url, storage_options=options) as reader:
        reader.read("b")
    ab.save(server.folder / kind, TREE, max_shard_bytes=limit)
    assert_whole(ab.load(url, storage_options=options))
    served = server.served
    assert_whole(ab.load(url, storage_options=options))
    assert server.served == served


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
@pytest.mark.parametrize("cache", ["", "blockcache::"])
@uses_block_cache
def test_an_open_reader_refuses_a_replaced_file(server, block_cache, validator, cache):
    server.validator, url = validator, f"{cache}{server.url}/single"
    options = block_cache if cache else None
    with ab.CheckpointReader(url, storage_options=options) as reader:
        reader.read("a")
        ab.save(server.folder / "single", {name: -x for name, x in TREE.items()})
        with pytest.raises(OSError, match=r"model\.safetensors': it was replaced"):
            reader.read("c")
    ab.save(server.folder / "single", TREE)
    assert_whole(ab.load(url, storage_options=options))


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
@pytest.mark.parametrize("cache", ["", "blockcache::"])
@uses_block_cache
def test_a_replaced_file_without_checksums_is_noticed_without_a_head(
    server, block_cache, validator, cache
):
    server.validator, file = validator, server.folder / "x.safetensors"
    safetensors.numpy.save_file(TREE, file)
    options = block_cache if cache else None
    with ab.CheckpointReader(f"{cache}{server.url}/{file.name}", storage_options=options) as reader:
        server.requests.clear()
        reader.read("a")
        assert set(server.requests) == {"GET"}
        longer = {} if validator else {"e": np.ones(1)}
        safetensors.numpy.save_file({name: -x for name, x in TREE.items()} | longer, file)
        with pytest.raises(OSError, match="it was replaced"):
            reader.read("c")


def test_checksums_notice_a_replacement_that_the_server_does_not_tell(server):
    with ab.CheckpointReader(f"{server.url}/single") as reader:
        ab.save(server.folder / "single", {name: -x for name, x in TREE.items()})
        with pytest.raises(FormatError, match="'c' does not match its checksum"):
            reader.read("c")


def test_a_replaced_file_in_another_protocol(memory, tmp_path):
    url, options = "memory://runs/x.safetensors", {"cache_storage": str(tmp_path)}
    memory.pipe(url, safetensors.numpy.save({name: -x for name, x in TREE.items()}))
    ab.load(f"simplecache::{url}", storage_options=options)
    with ab.CheckpointReader(url) as reader:
        memory.pipe(url, safetensors.numpy.save(TREE))
        with pytest.raises(OSError, match="it was replaced"):
            reader.read("c")
    assert_whole(ab.load(f"simplecache::{url}", storage_options=options))


@pytest.mark.parametrize("cache", ["", "blockcache", "simplecache", "filecache"])
@uses_block_cache
def test_failures_that_pass_are_retried(server, block_cache, cache):
    server.failures = itertools.cycle([503, 429, *[None] * 7])
    server.cuts = iter([True, False, True])
    url = f"{cache}::{server.url}/sharded".removeprefix("::")
    options = cache and {cache: block_cache["blockcache"], "http": block_cache["http"]}
    assert_whole(ab.load(url, storage_options=options))
    assert next(server.cuts, None) is None


@pytest.mark.parametrize(("status", "tries"), [(500, 5), (401, 1), (403, 1), (404, 1)])
def test_failures_that_last_are_reported(server, status, tries):
    with ab.CheckpointReader(f"{server.url}/single") as reader:
        server.failure, server.requests = status, []
        with pytest.raises(OSError, match="No such file" if status == 404 else str(status)):
            reader.read("a")
    assert server.requests == ["GET"] * tries


@pytest.mark.parametrize("path", ["sharded", "sharded/model.safetensors"])
def test_a_store_that_forbids_what_is_absent(server, path):
    server.absent = 403
    assert_whole(ab.load(f"{server.url}/{path}"))
    with pytest.raises(PermissionError, match="403"):
        ab.load(f"{server.url}/no/{path}")


@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_no_error_shows_the_secrets_of_a_url(server, capsys, cache):
    def signed(path, root=server.url):
        return f"{cache}{root.replace('//', '//ann:hunter2@')}/{path}?Signature=hunter2&x=a/b"

    def check(call, *arguments):
        with pytest.raises((OSError, ab.errors.Error)) as caught:
            call(*arguments)
        error = caught.value
        assert "hunter2" not in "".join(traceback.format_exception(error.with_traceback(None)))
        while error is not None:
            assert "hunter2" not in f"{error} {error!r} {getattr(error, 'filename', '')}"
            error = error.__context__

    server.token = "Basic YW5uOmh1bnRlcjI="
    with ab.CheckpointReader(signed("sharded")) as reader:
        assert "/sharded" in repr(reader)
        assert "hunter2" not in repr(reader)
        check(reader.read, "nothing")
    (server.folder / "junk.safetensors").write_text("not a checkpoint")
    for path in ("nothing", "junk.safetensors"):
        check(ab.load, signed(path))
    check(ab.load, signed("single"), {"other": 1})
    check(ab.load, signed("single", "nonsense://x"))
    check(ab.load, signed("single", "http://127.0.0.1:port"))
    check(ab.load, signed("single").encode())
    check(ab.load_function, signed("f.abf"))
    for path in ("new", "new.pt"):
        check(ab.save, signed(path), TREE)
    assert [main(["inspect", signed(path)]) for path in ("single", "nothing")] == [0, 2]
    assert "hunter2" not in "".join(capsys.readouterr())
    for server.failure in (403, 500):
        check(ab.load, signed("single"))


def test_a_forked_child_uses_its_parents_reader(server, python):
    python("-c", FORKED_READER, f"{server.url}/single")


def test_the_folder_of_a_cache_may_start_with_a_tilde(server, monkeypatch):
    monkeypatch.chdir(server.folder)
    monkeypatch.setenv("HOME", str(server.folder / "home"))
    options = {"simplecache": {"cache_storage": "~/cache"}}
    ab.load(f"simplecache::{server.url}/single", storage_options=options)
    assert sorted(os.listdir()) == ["home", "sharded", "single"]


def test_a_cache_that_does_not_check_needs_no_server(server, tmp_path):
    url = f"simplecache::{server.url}/single"
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache"), "check_files": False}}
    ab.load(url, storage_options=options)
    server.failure = 503
    assert_whole(ab.load(url, storage_options=options))


def test_npz_and_names_that_need_quoting(server):
    np.savez(server.folder / "arrays.npz", **TREE)
    assert_whole(ab.load(f"{server.url}/arrays.npz"))
    np.save(server.folder / "array.npy", [1, 2])
    assert ab.load(f"{server.url}/array.npy")[""].tolist() == [1, 2]
    ab.save(server.folder / "é/重み #1.safetensors", TREE, max_shard_bytes=1)
    assert_whole(ab.load(f"{server.url}/é/重み %231.safetensors"))


def test_options_reach_the_server_and_a_refusal_is_not_a_missing_file(server):
    server.token = "Bearer test"
    with pytest.raises(OSError, match=r"cannot read.*401"):
        ab.load(f"{server.url}/sharded")
    options = {"headers": {"Authorization": "Bearer test"}}
    assert_whole(ab.load(f"{server.url}/sharded", storage_options=options))


def test_missing_and_cut_files_are_named(server):
    with pytest.raises(FileNotFoundError, match="/nothing'"):
        ab.load(f"{server.url}/nothing")
    shard = next((server.folder / "sharded").glob("*00002-of*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(FormatError, match=f"{shard.name}': it is cut short"):
        ab.load(f"{server.url}/sharded")
    shard.unlink()
    with pytest.raises(FormatError, match=f"missing: '{shard.name}'"):
        ab.load(f"{server.url}/sharded")


def test_a_server_without_ranges_needs_a_whole_download(server, tmp_path):
    server.ranges = False
    with pytest.raises(UnsupportedError, match="simplecache::"):
        ab.load(f"{server.url}/sharded")
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    assert_whole(ab.load(f"simplecache::{server.url}/sharded", storage_options=options))


def test_the_command_takes_a_url(server, capsys):
    assert main(["inspect", f"{server.url}/sharded"]) == 0
    assert "  d: int32[65536]" in capsys.readouterr().out.splitlines()
    assert server.served < 1000


def test_urls_that_cannot_be_used(server):
    with pytest.raises(UnsupportedError, match="HTTP is for reading only"):
        ab.save(f"{server.url}/new.safetensors", TREE)
    with pytest.raises(UnsupportedError, match="fsspec cannot open 'nonsense://x'"):
        ab.load("nonsense://x")


def test_saving_through_a_cache_is_refused(memory):
    with pytest.raises(UnsupportedError, match="through a cache"):
        ab.save("simplecache::memory://runs", TREE)
    assert memory.ls("/runs", detail=False) == ["/runs/notes.txt"]


def test_a_file_url(tmp_path):
    ab.save(f"file://{tmp_path}/run", TREE)
    assert_whole(safetensors.numpy.load_file(tmp_path / "run/model.safetensors"))


@pytest.mark.parametrize("url", ["memory://runs", "memory://runs/last.safetensors"])
def test_saving_in_memory(memory, url):
    for limit, files in [(None, 1), (SIZE, 5), (2 * SIZE, 3), (None, 1)]:
        ab.save(url, TREE, max_shard_bytes=limit)
        assert_whole(ab.load(url))
        assert len(memory.ls("/runs")) == files + 1
    (stored,) = memory.glob("/runs/*.safetensors")
    assert_whole(safetensors.numpy.load(memory.cat(stored)))


@pytest.mark.parametrize(("before", "after"), list(itertools.product([None, SIZE], repeat=2)))
def test_a_full_store_leaves_the_old_checkpoint(memory, monkeypatch, before, after):
    ab.save("memory://runs", TREE, max_shard_bytes=before)
    stored = memory.cat("/runs/*")
    write, room = MemoryFile.write, [3 * SIZE]

    def write_while_there_is_room(file, data):
        room[0] -= len(data)
        if room[0] < 0:
            raise OSError(errno.ENOSPC, "No space left")
        return write(file, data)

    monkeypatch.setattr(MemoryFile, "write", write_while_there_is_room)
    with pytest.raises(OSError, match="No space left"):
        ab.save("memory://runs", {name: -x for name, x in TREE.items()}, max_shard_bytes=after)
    assert memory.cat(memory.ls("/runs", detail=False)) == stored


def test_a_writer_whose_shards_another_removed_leaves_the_checkpoint(memory, monkeypatch):
    ab.save("memory://runs", TREE, max_shard_bytes=SIZE)
    move = type(memory).mv

    def move_and_be_swept(system, source, target):
        move(system, source, target)
        if "00001-of" in target:
            system.rm_file(target)

    monkeypatch.setattr(type(memory), "mv", move_and_be_swept)
    with pytest.raises(OSError, match="another writer removed"):
        ab.save("memory://runs", [1, 2], max_shard_bytes=1)
    assert_whole(ab.load("memory://runs"))


@pytest.mark.parametrize("name", ["lr=1?x", "*", "run[1]", "run[1]/a*.safetensors"])
def test_glob_characters_in_a_url_are_plain(memory, name):
    memory.pipe("/runs/run1/model.safetensors", b"other")
    for limit, files in [(None, 1), (SIZE, 5), (None, 1)]:
        ab.save(f"memory://runs/{name}", TREE, max_shard_bytes=limit)
        assert_whole(ab.load(f"memory://runs/{name}"))
        assert len(memory.find("/runs")) == files + 2
    assert memory.cat("/runs/run1/model.safetensors") == b"other"
