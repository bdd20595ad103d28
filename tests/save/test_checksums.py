"""The checksums in a manifest, and `padwise inspect --verify`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

import padwise
from padwise._cli.main import main


def save(path, **options):
    ids = np.random.default_rng(0).integers(0, 1000, (60, 20)).tolist()
    padwise.Stream(lambda: {"input_ids": ids}).save(path, progress=False, **options)
    return json.loads((path / "_padwise.json").read_text())


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("options", [{"num_shards": 3}, {"max_shard_size": 4000}])
def test_each_shard_has_the_checksum_of_its_bytes(tmp_path, capsys, format, options):
    manifest = save(tmp_path, format=format, **options)
    assert manifest["version"] == 1
    for shard in manifest["shards"]:
        assert shard["xxh3_64"] == xxhash.xxh3_64_hexdigest((tmp_path / shard["name"]).read_bytes())
    assert main(["inspect", str(tmp_path), "--verify", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["verified_files"] == len(manifest["shards"]) > 1
    assert not printed.err


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.slow
def test_every_flipped_bit_is_found(tmp_path, capsys, format):
    shard = tmp_path / save(tmp_path, format=format, num_shards=2)["shards"][1]["name"]
    sound = shard.read_bytes()
    for bit in np.random.default_rng(0).integers(0, 8 * len(sound), 300):
        damaged = bytearray(sound)
        damaged[bit // 8] ^= 1 << bit % 8
        shard.write_bytes(damaged)
        assert main(["inspect", str(tmp_path), "--verify"]) == 1
        assert f"1 of 2 shards differ from their saved checksums: {shard.as_posix()};" in (
            capsys.readouterr().err
        )


def test_a_folder_without_checksums_says_so(tmp_path, capsys):
    old = next((Path(__file__).parents[1] / "fixtures").glob("saved*/**/_padwise.json")).parent
    shutil.copytree(old, tmp_path / "old")
    save(tmp_path / "new")
    assert main(["inspect", str(tmp_path / "old"), "--verify"]) == 1
    assert "save it again" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path / "new"), "--verify"]) == 0
    assert capsys.readouterr().out.startswith("Checksums match for 1 of 1 file\n")
