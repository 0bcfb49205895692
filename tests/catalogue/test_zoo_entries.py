"""Entries as people write them, and the way to their weights."""

import hashlib
import http.server
import os
import threading
import tomllib
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

import porter
from helpers import FRAMEWORKS, run, same_bits
from porter.catalogue import entry as entries
from zoo_kit import edit, weights


def test_add_needs_only_three_words_and_copies_no_weights(lab):
    entry = tomllib.loads((lab.zoo / "net.toml").read_text())
    assert entry["sha256"] == hashlib.sha256((lab.zoo / "weights/net.safetensors").read_bytes()).hexdigest()
    assert (entry["source"], entry["licence"], entry["targets"]) == ("weights/net.safetensors", "unknown", ["new"])
    assert {"oldlib", "numpy"} <= set(entry["reference"]["versions"])
    assert sorted(path.name for path in lab.zoo.iterdir()) == ["net.npz", "net.toml", "weights"]
    assert "already exists" in lab.run("zoo", "add", "net", "tiny", "sample:1", status=2).err
    assert "cannot name an entry" in lab.run("zoo", "add", "../net", "tiny", "sample:1", status=2).err


def test_an_entry_is_a_source(lab):
    lab.run("port", "tiny", "zoo:net", "--no-verify", "-o", "net.safetensors", without=FRAMEWORKS)
    same_bits(porter.open("net.safetensors"), weights())
    assert "an entry of tiny, not of s3fd" in lab.run("port", "s3fd", "zoo:net", status=2).err
    assert "Did you mean net" in lab.run("port", "tiny", "zoo:nett", status=2).err
    porter.save(weights(1), lab.zoo / "weights/net.safetensors")
    assert "the weights changed" in lab.run("port", "tiny", "zoo:net", "--no-verify", status=2).err


def test_a_plugin_brings_entries_and_a_teams_zoo_replaces_all(lab):
    lab.change("tiny", "def old(", "@hookimpl\ndef porter_zoos(): return [Path(__file__).parent / '../zoo']\ndef old(")
    assert {"net", "resnet18-a1"} <= {
        one["name"] for one in run("zoo", "list", "--json", path=lab.site).json["entries"]
    }
    assert [one["name"] for one in lab.run("zoo", "list", "--json").json["entries"]] == ["net"]


def test_a_plain_reference_from_elsewhere_serves(lab):
    source = lab.zoo / "weights/net.safetensors"
    run("record", "tiny", source, "-o", "old.npz", path=lab.site)
    added = lab.run("zoo", "add", "given", "tiny", source, "--reference", "old.npz", "--json", without=["oldlib"]).json
    assert (lab.zoo / "given.npz").read_bytes() == Path("old.npz").read_bytes()
    assert added["cases"][0]["status"] == "passed" and "source was not run" in added["cases"][0]["message"]
    lab.run("zoo", "update", "given")
    assert (lab.zoo / "given.npz").read_bytes() == Path("old.npz").read_bytes()


def test_a_reference_never_takes_the_name_of_the_weights(lab):
    porter.save(weights(), lab.zoo / "faces.npz")
    assert "faces.reference.npz" in lab.run("zoo", "add", "faces", "tiny", lab.zoo / "faces.npz").out
    assert "another tool's file" in lab.run("zoo", "add", "uv", "tiny", "sample:0", status=2).err


def test_an_entry_as_typed_on_windows_works(lab):
    digest = tomllib.loads((lab.zoo / "net.toml").read_text())["sha256"]
    lines = ['architecture = "Tiny"', r'source = ".\weights\net.safetensors"', f'sha256 = "{digest.upper()}"']
    for encoding in ("utf-8-sig", "utf-16"):
        (lab.zoo / "typed.toml").write_bytes("\r\n".join([*lines, 'license = "MIT"']).encode(encoding))
        assert Path(lab.run("zoo", "fetch", "typed").out.strip()).samefile(lab.zoo / "weights/net.safetensors")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('architecture = "tiny"', "", "architecture: add this field"),
        ('"tiny"', '"tinny"', "architecture: unknown architecture 'tinny'. Did you mean tiny"),
        ('flavour = "old"', 'flavour = "olde"', "flavour: unknown"),
        ('["new"]', '["jax"]', "targets: unknown"),
        ("targets", "target", "target: there is no such field (did you mean targets?)"),
        ('sha256 = "', 'sha256 = "0', "sha256: must be 64 hexadecimal digits"),
        ('source = "weights', 'source = "ftp://weights', "source: must be a path"),
        ("version = 1", "version = true", "version: this porter reads version 1"),
        ("version = 1", "version = 2", "version: this porter reads version 1"),
        ("[reference]", "[reference]\ntrained = true", "reference.trained: move this line above"),
    ],
)
def test_a_mistake_names_the_file_and_field(lab, old, new, words):
    edit(lab.zoo / "net.toml", old, new)
    assert f"net.toml: {words}" in lab.run("zoo", "list", status=2).err


@pytest.mark.parametrize(
    ("line", "words"),
    [("licence = “MIT”", "curly quotes"), ('licence =\xa0"MIT"', "no-break space"), ("```toml", "Markdown fence")],
)
def test_what_a_word_processor_did_is_named(line, words):
    Path("e.toml").write_text(line, encoding="utf-8")
    with pytest.raises(porter.PorterError, match=words):
        entries.read(Path("e.toml"))


TYPED = 'architecture = "tiny"\nsource = ".\\weights\\net.h5"\nlicence = "© Müller"\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_an_entry_has_the_same_values_however_it_was_saved(mark, encoding, newline):
    Path("e.toml").write_text(mark + TYPED, encoding=encoding, newline=newline)
    fields = entries.read(Path("e.toml")).fields
    assert (fields.source, fields.licence) == (r".\weights\net.h5", "© Müller")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le", "utf-32"])
def test_another_encoding_is_refused_and_never_guessed(encoding):
    Path("e.toml").write_text(TYPED, encoding=encoding)
    with pytest.raises(porter.PorterError, match="not UTF-8 text|not valid TOML"):
        entries.read(Path("e.toml"))


_WORD = st.text(st.characters(categories=["L", "N"], include_characters="'#= ._-"), min_size=1).map(lambda s: f"a{s}a")


@given(st.lists(_WORD, min_size=1, max_size=3), st.binary(min_size=32, max_size=32), st.booleans(), st.booleans())
def test_any_written_entry_reads_back(parts, digest, upper, crlf):
    fields = {
        "architecture": "a",
        "source": "\\".join(parts),
        "sha256": digest.hex().upper() if upper else digest.hex(),
    }
    Path("e.toml").write_text(tomlkit.dumps(fields), encoding="utf-8", newline="\r\n" if crlf else "\n")
    entry = entries.read(Path("e.toml"))
    assert (entry.located(entry.fields.source), entry.fields.sha256) == (Path(*parts), digest.hex())


@pytest.fixture
def served(lab, tmp_path, monkeypatch):
    """The entry `net` by URL. Each request takes the next of `answers`, and the last one repeats."""
    content, answers, asked = (lab.zoo / "weights/net.safetensors").read_bytes(), [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers[min(len(asked), len(answers) - 1)]
            asked.append(answer)
            body = {"page": b"<!DOCTYPE html><p>Sign in", "other": content[:-1] + b"?", "text": b"no"}.get(
                answer, content
            )
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if answer == "cut" else body)

    monkeypatch.setenv("PORTER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/net.safetensors?download=1"
        edit(lab.zoo / "net.toml", "weights/net.safetensors", url)
        yield url, answers, asked
        server.shutdown()


def cached():
    return [path for path in Path(os.environ["PORTER_CACHE"]).rglob("*") if path.is_file()]


def test_a_download_retries_is_kept_and_is_mended(lab, served):
    _, answers, asked = served
    answers += [503, "cut", 200]
    done = lab.run("zoo", "fetch", "net")
    assert "Downloading" in done.err and cached() == [Path(done.out.strip())]
    lab.run("zoo", "fetch", "net")
    assert len(asked) == 3
    Path("plain").touch()
    assert cached()[0].stat().st_mode == Path("plain").stat().st_mode
    cached()[0].write_bytes(b"damaged")
    same_bits(porter.open(lab.run("zoo", "fetch", "net").out.strip()), weights())


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (404, "404"),
        ("cut", "broke off"),
        ("page", "a web page"),
        ("text", "not a checkpoint"),
        ("other", "the weights changed"),
    ],
)
def test_a_bad_download_is_never_kept(lab, served, answer, words):
    served[1].append(answer)
    assert words in lab.run("zoo", "fetch", "net", status=2).err
    assert cached() == []


def test_with_no_hash_yet_only_a_checkpoint_is_kept(lab, served):
    url, answers, _ = served
    answers += ["text"] * 3 + [200]
    assert url in lab.run("zoo", "add", "web", "tiny", url, status=2).err
    assert cached() == [] and not (lab.zoo / "web.toml").exists()
    added = lab.run("zoo", "add", "web", "tiny", url, "--json").json
    assert (added["cases"][0]["status"], len(cached())) == ("passed", 1)
