"""Pickles that refer to something outside padwise: a server, a model, a trainer or Ray.

PYTHONPATH=tests python tests/stored/outside_samples.py tests/fixtures/outside-vN
"""

import contextlib
import pickle
import sys
import tempfile
from pathlib import Path

from stored_samples import TABLE, Pickler, Unpickler, resumed, use, write_json, write_sources

import padwise
from padwise import Dataset, Loader, Stream
from web_server import etag, serving


@contextlib.contextmanager
def served_sources():
    with tempfile.TemporaryDirectory() as folder, serving(folder) as server:
        write_sources(Path(folder))
        server.validators = etag
        yield server.url


def objects_over(url):
    lines = Stream(f"{url}/lines/*.jsonl", retries=2)
    return {
        "dataset-url": Dataset(f"{url}/saved-v1-parquet").shuffle(0),
        "stream-url": lines.shuffle(3, 16),
        "stream-url-query": Stream(f"{url}/lines/0.jsonl?download=true"),
        "stream-url-pair": Stream(f"{url}/megatron.idx"),
        "loader-url": resumed(Loader(lines, batch_size=4)),
    }


def tiny_llama():
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def trainer_in(folder):
    import datasets
    import transformers

    return transformers.Trainer(
        tiny_llama(),
        transformers.TrainingArguments(folder, use_cpu=True, report_to=[]),
        padwise.Collator(objective="causal"),
        datasets.Dataset(TABLE),
    )


def write_patches(path):
    """Stores what `skip_padding` adds to each module, with each module as its name."""
    stock, model = tiny_llama(), padwise.hf.skip_padding(tiny_llama())
    names = {id(module): name for name, module in model.named_modules()}

    class ByName(pickle.Pickler):
        def persistent_id(self, value):
            return names.get(id(value))

    added = {
        name: {key: vars(module)[key] for key in vars(module).keys() - vars(unpatched).keys()}
        for (name, module), unpatched in zip(model.named_modules(), stock.modules(), strict=True)
    }
    with path.open("xb") as file:
        ByName(file).dump({name: own for name, own in added.items() if own})


def write_trainer(path):
    """Stores what `speed_up` adds to a trainer, without the trainer."""
    with tempfile.TemporaryDirectory() as folder, path.open("xb") as file:
        trainer = trainer_in(folder)
        before = set(vars(trainer))
        padwise.hf.speed_up(trainer)
        added = {name: value for name, value in vars(trainer).items() if name not in before}
        Pickler(file, folder, trainer).dump(added)


def main(target):
    (target / "urls").mkdir(parents=True)
    expected = {}
    with served_sources() as url:
        for name, value in objects_over(url).items():
            with (target / "urls" / f"{name}.pickle").open("x+b") as file:
                Pickler(file, url, NotImplemented).dump(value)
                file.seek(0)
                expected[name] = use(name, Unpickler(file, url, None).load())
    write_json(target / "urls" / "expected.json", expected)
    write_patches(target / "patches.pickle")
    write_trainer(target / "trainer.pickle")
    (target / "ray.pickle").write_bytes(pickle.dumps(padwise.ray.Collator(pad_value=9)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
