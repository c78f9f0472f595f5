import os
import stat

import numpy as np
import pytest

import jaxgp as gp
from jaxgp._io.npz import read_arrays

DAMAGED_MESSAGE = "truncated, damaged or not a jaxgp file"


def generate_bit_flips(content):
    """One seeded bit flip in each byte."""
    for index, bit in enumerate(np.random.default_rng(0).integers(8, size=len(content)).tolist()):
        yield content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :]


def test_load_rejects_bit_flips_and_truncation(tmp_path):
    path = tmp_path / "saved"
    gp.save(path, np.arange(2.0))
    content = path.read_bytes()
    for damaged in (*generate_bit_flips(content), *(content[:size] for size in range(len(content)))):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=DAMAGED_MESSAGE):
            gp.load(path)


def test_read_arrays_without_file_checksum_never_returns_wrong_values(tmp_path):
    path = tmp_path / "saved.npz"
    np.savez(path, first=np.arange(2.0), second=np.arange(3))
    for damaged in generate_bit_flips(path.read_bytes()):
        path.write_bytes(damaged)
        try:
            arrays = read_arrays(path)
        except ValueError as error:
            assert DAMAGED_MESSAGE in str(error)
        else:
            assert {name: array.tolist() for name, array in arrays.items()} == {"first": [0, 1], "second": [0, 1, 2]}


def test_save_writes_archive_that_numpy_reads(tmp_path):
    gp.save(tmp_path / "saved", np.arange(2.0))
    with np.load(tmp_path / "saved") as archive:
        assert archive["0"].tolist() == [0, 1]


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_save_keeps_file_mode(tmp_path, mode):
    path = tmp_path / "saved"
    path.touch()
    path.chmod(mode)
    gp.save(path, 1)
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.skipif(os.name != "posix", reason="requires fsync on directories")
def test_save_syncs_file_then_directory(tmp_path, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.append(os.fstat(descriptor).st_ino))
    gp.save(tmp_path / "saved", 1)
    assert synced_inodes == [(tmp_path / "saved").stat().st_ino, tmp_path.stat().st_ino]


def test_save_keeps_existing_file_when_write_fails(tmp_path, monkeypatch):
    def write_partially(file, **_):
        file.write(b"partial")
        raise OSError("No space left on device")

    gp.save(tmp_path / "saved", 1)
    monkeypatch.setattr(np, "savez", write_partially)
    with pytest.raises(OSError, match="No space"):
        gp.save(tmp_path / "saved", 2)
    assert gp.load(tmp_path / "saved") == 1
    assert os.listdir(tmp_path) == ["saved"]
