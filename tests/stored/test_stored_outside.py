"""What a release pickled of URLs, models, trainers and Ray opens in this one."""

import json
import pickle

import pyarrow as pa
import pytest
from outside_samples import served_sources, tiny_llama, trainer_in
from stored_samples import FIXTURES, Unpickler, use

import padwise

pytestmark = pytest.mark.parametrize(
    "stored", sorted(FIXTURES.glob("outside-v*")), ids=lambda path: path.name
)


@pytest.fixture
def hf():
    pytest.importorskip("transformers", "4.57")


@pytest.mark.slow
def test_datasets_and_streams_over_urls(stored):
    expected = json.loads((stored / "urls" / "expected.json").read_text())
    assert len(expected) == 5
    with served_sources() as url:
        for name, result in expected.items():
            with (stored / "urls" / f"{name}.pickle").open("rb") as file:
                assert use(name, Unpickler(file, url, None).load()) == result, name


@pytest.mark.slow
def test_a_patched_model(stored, hf):
    import torch

    stock, model = tiny_llama(), tiny_llama()

    class ByName(pickle.Unpickler):
        persistent_load = staticmethod(model.get_submodule)

    with (stored / "patches.pickle").open("rb") as file:
        for name, attributes in ByName(file).load().items():
            vars(model.get_submodule(name)).update(attributes)
    batch = padwise.pad_batch({"input_ids": [[5] * 400] + [[6, 7]] * 15})
    is_real, logits = batch["attention_mask"].bool(), model(**batch).logits
    torch.testing.assert_close(logits[is_real], stock(**batch).logits[is_real])
    assert not logits[~is_real].any()


@pytest.mark.slow
def test_a_trainer_that_was_sped_up(stored, hf, tmp_path):
    trainer = trainer_in(tmp_path)
    with (stored / "trainer.pickle").open("rb") as file:
        vars(trainer).update(Unpickler(file, tmp_path, trainer).load())
    assert isinstance(trainer.get_train_dataloader().dataset, padwise.Dataset)


@pytest.mark.slow
def test_a_collator_for_ray(stored):
    pytest.importorskip("ray")
    collate = pickle.loads((stored / "ray.pickle").read_bytes())
    batch = collate(pa.table({"input_ids": [[5, 6], [7]]}))
    assert batch["input_ids"].tolist() == [[5, 6], [7, 9]]
