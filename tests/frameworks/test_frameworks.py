"""Under the real frameworks, a resumed run sees the rows of the unbroken one."""

from pathlib import Path

import framework_runs as runs
import lightning
import pytest
import transformers
from accelerate import skip_first_batches
from framework_runs import EPOCHS, LOADERS, ROWS
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from loading_samples import flat, row_numbers
from padwise import Loader
from real_ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _forget_the_accelerator():
    yield
    runs.forget_accelerator()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(Path(runs.__file__), tmp_path_factory.mktemp("ranks"))


def assert_resumes(run):
    for name, seen in run["resumed"].items():
        done = int(name.partition("-")[2])
        assert seen == run["unbroken"][done:] != [], name


def assert_every_row_in_each_epoch(*of_ranks):
    epochs = [
        flat(flat(own[epoch * len(own) // EPOCHS :][: len(own) // EPOCHS]) for own in of_ranks)
        for epoch in range(EPOCHS)
    ]
    assert [sorted(rows) for rows in epochs] == [list(range(ROWS))] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS


def without_epochs(run):
    return [rows for _, rows in run["unbroken"]]


STATEFUL = {
    **LOADERS,
    "sampler": lambda: runs.sampled(StatefulDataLoader),
    "workers": lambda: runs.sampled(StatefulDataLoader, num_workers=1),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_lightning(kind, tmp_path):
    run = runs.under_lightning(STATEFUL[kind], tmp_path)
    assert_every_row_in_each_epoch(without_epochs(run))
    assert run["validated"] == list(range(EPOCHS))
    assert_resumes(run)


def fit(loader, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": False, "limit_val_batches": 0, **quiet, **options}
    module, trainer = runs.Module(), lightning.Trainer(accelerator="cpu", **options)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return module.seen


def test_lightning_sets_the_epoch_of_a_stream_that_it_cuts_short():
    loader = LOADERS["stream"]()
    loader.sampler.set_epoch(3)
    next(iter(loader))
    assert loader.state_dict()["epoch"] == 3
    seen = fit(LOADERS["stream"](), max_epochs=3, limit_train_batches=1)
    assert len({tuple(rows) for _, rows in seen}) == 3


@pytest.mark.parametrize("steps", [1, 3, 11])
def test_a_state_taken_after_lightning_has_stopped_holds_back_no_batch(steps):
    loader, resumed = LOADERS["stream"](), LOADERS["stream"]()
    seen = [rows for _, rows in fit(loader, max_steps=steps)]
    resumed.load_state_dict(loader.state_dict())
    assert seen + row_numbers(resumed) == row_numbers(LOADERS["stream"]())


def test_lightning_resumed_on_more_ranks_is_refused(tmp_path):
    fit(Loader(runs.DATA, batch_size=6), max_epochs=1, callbacks=[runs.SaveAlways(tmp_path)])
    two = Loader(runs.DATA, batch_size=6, rank=0, world_size=2)
    with pytest.raises(ValueError, match="before all of its rows.*as many ranks"):
        fit(two, tmp_path / "step-2.ckpt", max_epochs=1)


@pytest.mark.parametrize(("batch_size", "is_refused"), [(5, True), (6, False)])
def test_trainer_evaluating_unequal_batches_is_refused(tmp_path, batch_size, is_refused):
    class Trainer(transformers.Trainer):
        def get_eval_dataloader(self, data=None):
            return Loader(runs.DATA, batch_size=batch_size)

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = Trainer(runs.Model(), arguments, eval_dataset=runs.DATA)
    assert ("its own DataLoader" in runs.message_of(trainer.evaluate)) == is_refused


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_metrics_are_whole_within_the_last_step_of_a_prepared_loader(kind, accumulated):
    accelerator = runs.new_accelerator(gradient_accumulation_steps=accumulated)
    for step in accelerator.prepare(DataLoader(range(9), batch_size=4)):
        rows = [
            accelerator.gather_for_metrics(row_numbers([batch])[0], use_gather_object=True)
            for batch in LOADERS[kind]()
        ]
        assert sorted(flat(rows)) == list(range(ROWS))
        assert accelerator.gradient_state.end_of_dataloader == (len(step) == 1)


class Proxy:
    def __init__(self, loader):
        self.loader = loader

    def __getattr__(self, name):
        return getattr(self.loader, name)


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_batches_are_skipped_through_proxies(kind):
    rest = skip_first_batches(Proxy(Proxy(LOADERS[kind]())), 3)
    assert row_numbers(rest) == row_numbers(LOADERS[kind]())[3:]


def test_accelerate_saves_the_place_of_a_registered_loader(tmp_path):
    accelerator, loader = runs.new_accelerator(), LOADERS["stream"]()
    accelerator.register_for_checkpointing(loader)
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path)
    rest = row_numbers(batches)
    accelerator.load_state(tmp_path)
    assert row_numbers(loader) == rest


@pytest.mark.parametrize("kind", ["dataset", "sampler"])
def test_trainer(kind, tmp_path):
    run = runs.under_trainer(LOADERS[kind], tmp_path)
    assert_every_row_in_each_epoch(run["unbroken"])
    assert_resumes(run)


def test_trainer_resumes_a_stream_in_its_first_pass_and_refuses_later(tmp_path):
    run = runs.under_trainer(LOADERS["stream"], tmp_path, steps=36, points=[2, 12])
    assert_every_row_in_each_epoch(run["unbroken"])
    assert_resumes(run)
    with pytest.raises(ValueError, match="only in its first pass.*Loader over a Dataset"):
        runs.under_trainer(LOADERS["stream"], tmp_path / "later", steps=15, points=[13])


@pytest.mark.parametrize("kind", LOADERS)
def test_accelerate(kind):
    run = runs.under_accelerate(LOADERS[kind])
    assert_every_row_in_each_epoch(run["unbroken"])
    assert_resumes(run)


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_lightning_on_two_ranks(ranks, kind):
    assert_every_row_in_each_epoch(*map(without_epochs, ranks[f"lightning {kind}"]))
    for run in ranks[f"lightning {kind}"]:
        assert run["validated"] == list(range(EPOCHS))
        assert_resumes(run)


def test_lightning_on_two_ranks_names_the_loader_that_works(ranks):
    assert all("padwise.Loader" in message for message in ranks["lightning sampler"])
    for message in ranks["lightning whole stream"]:
        assert "padwise.Loader" in message
        assert "stream.shard" in message


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
def test_hugging_face_on_two_ranks(ranks, framework, kind):
    both = ranks[f"{framework} {kind}"]
    for run in both:
        assert_resumes(run)
    if kind == "sampler":  # `accelerate` repeats rows to fill the last step
        assert set(flat(flat(run["unbroken"]) for run in both)) == set(range(ROWS))
    else:
        assert_every_row_in_each_epoch(*(run["unbroken"] for run in both))


def test_trainer_on_two_ranks_refuses_to_dispatch_packs_and_its_remedy_works(ranks):
    for message in ranks["dispatched packs"]:
        assert 'accelerator_config={"dispatch_batches": False}' in message
    batches = flat(ranks["undispatched packs"])
    assert [boundaries for _, boundaries in batches] == [[0, 4, 7, 11, 14]] * 4
    assert set(flat(ids for ids, _ in batches)) == set(range(1, 17))


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_accumulation_ends_with_the_epoch_and_metrics_have_each_row_once(ranks, kind):
    for run in ranks[f"accumulated {kind}"]:
        assert run["steps"] == [False, True] * 2
        assert sorted(run["rows"]) == sorted([*range(7)] * 2)
