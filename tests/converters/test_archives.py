import io
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from converters.sources import archives
from converters.sources.finding import find_model
from predictor import ModelError
from tests.models import dense_answer, load
from tests.oracle import floats


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_ORT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "archives"


def tar_of(path, *members):
    """Each member is a name, its bytes, and any fields of its header."""
    with tarfile.open(path, "w:gz") as tar:
        for name, data, fields in members:
            info = tarfile.TarInfo(name)
            for field, value in {"size": len(data), **fields}.items():
                setattr(info, field, value)
            tar.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize("form", ["tar", "gztar", "xztar", "zip"])
def test_an_archive_is_the_model_in_it(dense, tmp_path, form):
    shutil.copytree(dense, tmp_path / "tree" / "models" / "v1" / "dense")
    (tmp_path / "tree" / "._models").touch()
    downloads = tmp_path / "downloads"
    archive = shutil.make_archive(downloads / "dense", form, tmp_path / "tree")
    for path in (archive, downloads / "dense", downloads, shutil.copy(archive, tmp_path / "no suffix")):
        assert find_model(path).digest() == find_model(dense).digest()
    assert len(list(downloads.iterdir())) == 1
    np.testing.assert_allclose(load(archive).run([x := floats(3, 4)])[0], dense_answer(x), atol=1e-5)


def test_a_zip_from_windows(dense, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in dense.iterdir():
            archive.writestr(f"dense\\{path.name}", path.read_bytes())
    assert find_model(tmp_path / "a.zip").digest() == find_model(dense).digest()


def test_without_a_usable_cache(dense, tmp_path, cache):
    cache.parent.touch()
    archive = shutil.make_archive(tmp_path / "dense", "tar", dense)
    assert find_model(archive).digest() == find_model(dense).digest()


def test_copies_that_nobody_loads_are_dropped(dense, tmp_path, cache):
    old, used = (find_model(shutil.make_archive(tmp_path / "m", form, dense)).program for form in ("tar", "zip"))
    for program in (old, used):
        os.utime(program.parent, (0, 0))
    find_model(tmp_path / "m.zip")
    find_model(shutil.make_archive(tmp_path / "m", "gztar", dense))
    assert (old.exists(), used.exists()) == (False, True)


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{}/escaped"])
def test_nothing_is_written_outside(tmp_path, cache, name):
    archive = tar_of(tmp_path / "a.tgz", (name.format(tmp_path), b"x", {}))
    with pytest.raises(ModelError, match="outside its own folder"):
        find_model(archive)
    assert not list(tmp_path.rglob("escaped")) and not list(cache.iterdir())


def test_links_lead_nowhere(tmp_path, cache):
    link = ("out", b"", {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)})
    twin = ("out/model.pdiparams", b"", {"type": tarfile.LNKTYPE, "linkname": "out/model.pdmodel"})
    source = find_model(tar_of(tmp_path / "a.tgz", link, ("out/model.pdmodel", b"x", {}), twin))
    assert source.program.resolve().is_relative_to(cache) and source.params.read_bytes() == b"x"
    assert not (tmp_path / "model.pdmodel").exists()


def test_limits(tmp_path, cache, monkeypatch):
    info = tarfile.TarInfo("huge")
    info.size = archives.MAX_BYTES + 1
    (tmp_path / "huge.tar").write_bytes(info.tobuf())
    with pytest.raises(ModelError, match="more than 8 GiB"):
        find_model(tmp_path / "huge.tar")
    monkeypatch.setattr(archives, "MAX_MEMBERS", 2)
    with pytest.raises(ModelError, match="more than 2 files"):
        find_model(tar_of(tmp_path / "many.tgz", *((name, b"", {}) for name in "abc")))
    assert not list(cache.iterdir())


@pytest.mark.parametrize("form", ["tar", "gztar", "zip"])
def test_a_download_that_was_cut_short(dense, tmp_path, cache, form):
    archive = shutil.make_archive(tmp_path / "dense", form, dense)
    os.truncate(archive, 3000)
    with pytest.raises(ModelError, match="cut short.*Download it again"):
        find_model(archive)
    assert not list(cache.iterdir())


def test_archives_that_hold_no_model(tmp_path, cache):
    (tmp_path / "page.tar").write_text("<!DOCTYPE html><html>")
    with pytest.raises(ModelError, match="saved web page"):
        find_model(tmp_path / "page.tar")
    with pytest.raises(ModelError, match=r"no inference model in \S+train\.tgz.*training checkpoint"):
        find_model(tar_of(tmp_path / "train.tgz", ("best/best.pdparams", b"x", {})))
