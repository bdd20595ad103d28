"""What `compare` runs: the steps of a trainer, or those of a model on the user's batches."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, Protocol

from torch import Tensor

from padwise._util.trees import map_tensors
from padwise.hf._skipping import _in_trainer, _install
from padwise.hf._skipping._tensors import copied

#: A trainer takes these options of checkpointing out of those that it passes on to torch.
_CHECKPOINTING = ("every_n_layers", "offload")


class Job(Protocol):
    #: The model that is trained, and then the others that a step may call.
    models: list[Any]
    #: Whether code that no check of a model covers reads the outputs.
    has_own_loss: bool
    #: The other objects that a step, or the loading of its batch, may change.
    involved: list[Any]

    def prepare(self, steps: int) -> list[Any]:
        """Sets the models up for training, and returns what `loss` takes for each step."""

    def loss(self, step: Any) -> Any: ...


class ModelJob:
    def __init__(
        self, model: Any, batches: Iterable[Any] | None, loss: Callable[[Any, Any], Any] | None
    ) -> None:
        _install.checked_backbones(model)
        if not isinstance(batches, Iterable) or isinstance(batches, Mapping | Tensor):
            raise TypeError("compare needs batches for a model, such as a Loader or [batch]")
        self.models, self.involved = [model], [getattr(batches, "collate_fn", None), batches]
        self.has_own_loss = loss is not None
        self._batches, self._loss = batches, loss or _loss_of_model

    def prepare(self, steps: int) -> list[Any]:
        device = next(self.models[0].train().parameters()).device
        # A `collate_fn` may fill the same tensors again for its next batch.
        return [
            map_tensors(lambda tensor: tensor.to(device, copy=True), batch)
            for batch in islice(self._batches, steps)
        ]

    def loss(self, step: Any) -> Any:
        return self._loss(self.models[0], copied(step))


def _loss_of_model(model: Any, batch: Any) -> Any:
    return getattr(model(**batch), "loss", None)


class TrainerJob:
    """This job calls `compute_loss` and not `training_step`, since that may step an optimizer."""

    def __init__(self, trainer: Any) -> None:
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise ValueError(
                "under FSDP and DeepSpeed, only train() sets the model up; compare with a trainer "
                "that uses neither, and with fewer layers if the model needs that to fit"
            )
        self._trainer, self.models = trainer, _in_trainer.models_of(trainer)
        self.has_own_loss = _in_trainer.has_own_loss(trainer)
        accelerator = trainer.accelerator
        self.involved = [
            trainer,
            trainer.state,
            trainer.data_collator,
            vars(trainer).get("_get_dataloader"),
            accelerator,
            accelerator.gradient_state,
        ]

    def prepare(self, steps: int) -> list[Any]:
        trainer, model = self._trainer, self._trainer.model.train()
        trainer.current_gradient_accumulation_steps = 1
        if trainer.args.gradient_checkpointing:
            options = dict(trainer.args.gradient_checkpointing_kwargs or {})
            own = {name: options.pop(name) for name in _CHECKPOINTING if name in options}
            # Later releases of transformers 5 deprecate the older name.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)(options or None, **own)
        batches, prepared = iter(trainer.get_train_dataloader()), []
        for _ in range(steps):
            taken, targets = trainer.get_batch_samples(batches, 1, trainer.args.device)
            # A trainer that learns from its own completions generates and scores them here.
            prepared += [(trainer._prepare_inputs(batch), targets) for batch in taken]
        return prepared

    def loss(self, step: Any) -> Any:
        trainer, (inputs, targets) = self._trainer, step
        # In `train`, it is the prepared model that turns autocast on.
        with trainer.accelerator.autocast(), trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model, copied(inputs), num_items_in_batch=targets)
