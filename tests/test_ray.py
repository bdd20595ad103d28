"""Ray Data on a local instance that talks to nothing but loopback."""

import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
import transformers

import padwise

pytestmark = pytest.mark.slow

ray = pytest.importorskip("ray")

RNG = np.random.default_rng(0)
DOCUMENTS = [RNG.integers(1, 1000, length).tolist() for length in RNG.integers(1, 20, 90)]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # A short path, because Ray puts sockets in it.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        # Unless this file names a cloud, Ray asks the metadata services, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        patch.setattr(ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, False)
        # With clusters on, Ray swaps 127.0.0.1 for the address that routes to the internet.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        accelerators = ray._private.accelerators.get_all_accelerator_resource_names() - {"GPU"}
        ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
            include_dashboard=False,
            num_cpus=2,
            num_gpus=0,
            resources=dict.fromkeys(accelerators, 0),
            object_store_memory=100 << 20,
        )
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.execution_options.preserve_order = True
        yield
        ray.shutdown()


def blocks(**columns):
    table = pa.table(columns)
    return ray.data.from_arrow([table.slice(start, 25) for start in range(0, len(table), 25)])


def padded(rows, pad):
    width = max(map(len, rows))
    return [row + [pad] * (width - len(row)) for row in rows]


def test_batches_that_span_blocks():
    data = blocks(input_ids=DOCUMENTS, label=range(90))
    tokenizer = SimpleNamespace(pad_token_id=7)
    collate = padwise.ray.Collator(tokenizer)
    batches = list(data.iter_torch_batches(batch_size=32, collate_fn=collate))
    assert torch.cat([batch["labels"] for batch in batches]).tolist() == list(range(90))
    for batch in batches:
        rows = [DOCUMENTS[row] for row in batch["labels"]]
        assert batch["input_ids"].tolist() == padded(rows, 7)
        assert batch["attention_mask"].sum(1).tolist() == list(map(len, rows))
    assert collate.tokenizer is tokenizer


def test_numpy_columns_keep_their_shapes():
    def to_numpy(row):
        ids = np.array(row["input_ids"])
        return {"input_ids": ids, "pairs": np.stack([ids, -ids], 1), "grid": np.eye(2) * ids[0]}

    data = blocks(input_ids=DOCUMENTS).map(to_numpy)
    collate = padwise.ray.Collator(stack=["grid"])
    (batch,) = data.iter_torch_batches(batch_size=90, collate_fn=collate)
    assert batch["input_ids"].tolist() == padded(DOCUMENTS, 0)
    assert torch.equal(batch["pairs"], torch.stack([batch["input_ids"], -batch["input_ids"]], 2))
    assert torch.equal(batch["grid"], torch.eye(2) * batch["input_ids"][:, :1, None])


def test_each_of_rays_own_types():
    from ray.data.extensions import (
        ArrowPythonObjectArray,
        ArrowTensorTypeV2,
        ArrowVariableShapedTensorArray,
    )

    flat = pa.array([[1, 2, 3, 4], [5, 6, 7, 8], [9, 9, 9, 9]], pa.large_list(pa.int64()))
    ragged = [np.array(row) for row in ([1], [2, 3], [4])]
    table = pa.table(
        {
            "input_ids": ArrowVariableShapedTensorArray.from_numpy(ragged),
            "row": ArrowTensorTypeV2((4,), pa.int64()).wrap_array(flat),
            "grid": ArrowTensorTypeV2((2, 2), pa.int64()).wrap_array(flat),
            "pickled": ArrowPythonObjectArray.from_objects([{1}, {2}, {3}]),
        }
    )
    batch = padwise.ray.Collator()(table.slice(1))
    assert batch["input_ids"].tolist() == [[2, 3], [4, 0]]
    assert batch["row"].tolist() == [[5, 6, 7, 8], [9, 9, 9, 9]]
    assert batch["grid"].tolist() == [[[5, 6], [7, 8]], [[9, 9], [9, 9]]]
    assert batch["pickled"] == [{2}, {3}]


def test_packing_inside_map_batches():
    packs = blocks(input_ids=DOCUMENTS).map_batches(
        lambda table: padwise.Dataset(table).pack(32).to_arrow(),
        batch_format="pyarrow",
        batch_size=50,
    )
    found, rows = [], 0
    collate = padwise.ray.Collator(objective="causal")
    for batch in packs.iter_torch_batches(batch_size=4, collate_fn=collate):
        assert batch.to("cpu")["use_cache"] is False
        pieces = batch["input_ids"].flatten().split(batch["cu_seq_lens_q"].diff().tolist())
        found += [piece.tolist() for piece in pieces if piece.any()]
        rows += len(batch["input_ids"])
    assert sorted(found) == sorted(DOCUMENTS)
    assert rows < 1.2 * sum(map(len, DOCUMENTS)) / 32


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_packed_documents_stay_apart(model_type):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.2, **sizes, **ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def logits_of_next(first):
        packs = blocks(input_ids=[[first, 5, 6, 7], [21, 22, 23]]).map_batches(
            lambda table: padwise.Dataset(table).pack(7).to_arrow(),
            batch_format="pyarrow",
            batch_size=2,
        )
        (batch,) = packs.iter_torch_batches(collate_fn=padwise.ray.Collator())
        assert batch["input_ids"].tolist() == [[first, 5, 6, 7, 21, 22, 23]]
        # The control is the same batch without the keys that keep the documents apart.
        control = {key: batch[key] for key in ("input_ids", "position_ids")}
        return model(**batch).logits[0, 4:], model(**control).logits[0, 4:]

    (before, control_before), (after, control_after) = logits_of_next(3), logits_of_next(4)
    assert torch.equal(before, after)
    assert (control_before - control_after).abs().max() > 1e-2


def test_a_worker_loads_an_engine_once(bert, texts):
    def tokenize(table):
        from padwise._text.engine import _engines

        ids = padwise.Dataset(table).tokenize(bert, num_threads=1, progress=False).to_arrow()
        (engine,) = _engines.values()
        engine.calls = getattr(engine, "calls", 0) + 1
        return ids.append_column("calls", pa.array([engine.calls] * len(ids)))

    rows = (
        blocks(text=texts[:200])
        .map_batches(tokenize, batch_format="pyarrow", batch_size=10)
        .take_all()
    )
    assert [list(row["input_ids"]) for row in rows] == bert(texts[:200], verbose=False)["input_ids"]
    assert sum(row["calls"] == 1 for row in rows) <= 40


# This leaves a second engine in the workers, so it must come after the test above.
@pytest.mark.parametrize("packs", [False, True], ids=["documents", "packs"])
def test_the_noted_pad_id_arrives(gpt2, packs):
    texts = [" ".join(["word"] * len(document)) for document in DOCUMENTS]
    data = blocks(text=texts).map_batches(
        lambda table: padwise.Dataset(table).tokenize(gpt2, progress=False).to_arrow(),
        batch_format="pyarrow",
        batch_size=25,
    )
    if packs:
        data = data.map_batches(
            lambda table: padwise.Dataset(table, columns=["input_ids"]).pack(23).to_arrow(),
            batch_format="pyarrow",
            batch_size=40,
        )
    data, tokens = data.materialize(), sum(map(len, DOCUMENTS))
    assert data.num_blocks() > 1
    # Some of the small batches lie within a block, and the large one spans all blocks.
    for batch_size in 7, 90:
        batches = data.iter_torch_batches(batch_size=batch_size, collate_fn=padwise.ray.Collator())
        ids = torch.cat([batch["input_ids"].flatten() for batch in batches])
        assert (ids != gpt2.eos_token_id).sum() == tokens < len(ids)


def test_bad_data_reaches_the_consumer():
    data = blocks(input_ids=[[1], None])
    with pytest.raises(Exception, match="'input_ids', row 1: found a null"):
        list(data.iter_torch_batches(collate_fn=padwise.ray.Collator()))


def test_the_page_of_the_docs_runs():
    page = (Path(__file__).parents[1] / "docs" / "ray.md").read_text()
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, namespace)
    assert namespace["batch"]["input_ids"].shape[1] == 16


def test_the_example_goes_from_text_files_to_a_folder_of_packs(tmp_path, texts, gpt2):
    import prepare_on_ray

    files = [tmp_path / f"{number}.jsonl" for number in range(3)]
    for number, file in enumerate(files):
        file.write_text("\n".join(json.dumps({"text": text}) for text in texts[number:90:3]))
    # Ray's workers do not have the examples on their path.
    ray.cloudpickle.register_pickle_by_value(prepare_on_ray)
    packs = prepare_on_ray.prepare(files, tmp_path / "packs", gpt2.name_or_path, 128)
    rows = gpt2(texts[:90])["input_ids"]
    expected = [id for row in rows for id in (*row, gpt2.eos_token_id)]
    assert sorted(id for row in packs for id in row["input_ids"]) == sorted(expected)
    assert "cu_seq_lens_q" in padwise.Collator(objective="causal")(packs.select([0]))


def test_the_instance_stays_on_loopback():
    addresses = {
        address.ip.removeprefix("::ffff:")
        for child in psutil.Process().children(recursive=True)
        if child.name() in ("raylet", "gcs_server")
        for connection in child.net_connections()
        for address in (connection.laddr, connection.raddr)
        if address
    }
    assert addresses == {"127.0.0.1"}
