"""transformers' Trainer, with checkpoints that are written in the background.

Its own `_save_checkpoint` still runs, and so does that of any subclass. We leave out the parts that
write weights and state or delete folders, and then start our save in the same folder.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel
from transformers.trainer import TRAINER_STATE_NAME

from ..adapters.per_rank import PerRank, RandomState
from ..api.load import load
from ..api.local import holds_checkpoint, load_content_metadata
from ..api.opened import open_checkpoint
from ..distributed.rounds import CollectiveCall
from ..errors import CheckpointLayoutError
from ..reporting import issue_warnings, log
from ..storage.guarded_store import GuardedStore
from ..storage.location import open_store
from .hub import WEIGHT_FILES
from .loading import load_pretrained
from .output_dir import PREFIX, OutputDir, write_files
from .support import check_accelerator, check_arguments, needs_checkpoint
from .trainer_saves import Saves
from .trainer_state import (
    adapter_names,
    bare_model,
    limited_to,
    side_files,
    trainable_names,
    training_objects,
)

_ABOUT = "transformers_trainer"  # Our entry in a checkpoint's content metadata.


class TrainerMixin(transformers.Trainer):
    """For a subclass of transformers' Trainer: `class Mine(SFTTrainer, TrainerMixin)`.

    Attributes:
        checkpoint_options: `persistent`, `strategy`, `max_in_flight`, `timeout` and `on_stats`,
            as for `FileSystemAsyncWriter`.
    """

    checkpoint_options: Mapping[str, Any] = {}

    # Private to this class, since subclasses come from other projects.
    __saves: Saves | None = None
    __is_training = __is_saving = False
    __constants: tuple[list[str] | None, dict[str, bytes]] | None = None
    __random_state: Any = None

    @wraps(transformers.Trainer.__init__, assigned=["__doc__"])  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as self.__after_init:
            super().__init__(*args, **kwargs)
        del self.__after_init

    def _validate_args(self) -> None:
        super()._validate_args()
        if self.is_distributed_loading_by_transformers:
            # The constructor would refuse the model, whose optimizer state it cannot save. We can.
            args = self.args
            self.__after_init.callback(setattr, args, "save_only_model", args.save_only_model)
            args.save_only_model = True

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self, TrainerMixin)
        super().create_accelerator_and_postprocess()
        check_accelerator(self)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. It returns once the last checkpoint is committed and rotated."""
        self.__random_state = None
        folder = self.__choose(resume_from_checkpoint) if resume_from_checkpoint else None
        with self.__saving():
            self.__is_training = True
            try:
                return super().train(folder, *args, **kwargs)
            finally:
                self.__is_training = False

    # Saving

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not self.__is_training:
            with self.__saving():
                self.__save(model, trial)
        else:
            self.__save(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not (self.__is_saving and _internal_call):
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.__is_saving:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self.__is_saving:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self.__is_saving:
            super()._save_rng_state(output_dir)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.__saves:
            self.__saves.poll()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self.__saves:
            self.__saves.wait()
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    @contextmanager
    def __saving(self) -> Iterator[None]:
        error = None
        try:
            yield
            if self.__saves:
                self.__saves.wait()
        except BaseException as raised:
            error = raised
            raise
        finally:
            saves, self.__saves, self.__constants = self.__saves, None, None
            if saves:
                saves.close(error)

    def __save(self, model: Any, trial: Any) -> None:
        args, step, is_first = self.args, self.state.global_step, self.is_world_process_zero()
        if self.__saves is None:
            options = {**self.checkpoint_options, "timeout": self.__timeout()}
            self.__saves = Saves(self._get_output_dir(trial), options)
        saves = self.__saves
        saves.begin(step)
        # Without a limit, it deletes nothing.
        limit, args.save_total_limit, self.__is_saving = args.save_total_limit, None, True
        try:
            super()._save_checkpoint(model, trial)
        finally:
            args.save_total_limit, self.__is_saving = limit, False

        # Loggers differ between ranks, so any rank's callback counts.
        readers = [type(c).__name__ for c in self.callback_handler.callbacks if needs_checkpoint(c)]
        about, is_new = {}, self.__constants is None

        def describe() -> list[str]:
            if self.__constants is None:
                files = side_files(self) if is_first else {}
                self.__constants = adapter_names(bare_model(self)), files
            if is_first:
                folder = self.__open(saves.folders.location(step))
                about["state"] = folder.read_bytes(TRAINER_STATE_NAME)
            return readers

        with CollectiveCall(None, f"describe step {step}", self.__timeout()) as call:
            readers = call.gather_and_decide(
                "describing the checkpoint", describe, lambda own: sorted(set().union(*own))
            )
        names, files = self.__constants or (None, {})
        state = {"model": bare_model(self)}
        if not args.save_only_model:
            state |= training_objects(self) | {"rng": PerRank(RandomState())}
        batch = self.get_total_train_batch_size(args)
        metadata = {_ABOUT: {**about, "keys": list(state), "weights": names, "batch": batch}}
        best = self.state.best_model_checkpoint
        with limited_to(state["model"], names):
            saves.start(step, state, metadata, files, limit, best and Path(best).name)
        if readers:
            if is_new and is_first:
                log.warning(
                    "Training waits for each checkpoint, since %s has on_save. Give a callback "
                    "needs_checkpoint = False if it does not read the folder",
                    ", ".join(readers),
                )
            saves.wait()

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if about := self.__about(resume_from_checkpoint):
            if not self.__is_training:  # Otherwise the weights come with the optimizer's state.
                self.__load({}, resume_from_checkpoint, about)
        elif not self.__load_stock_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and (about := self.__about(checkpoint)):
            rng = PerRank(None, on_resize="keep")
            objects = training_objects(self) | {"rng": rng}
            self.__load(
                {k: own for k, own in objects.items() if k in about["keys"]}, checkpoint, about
            )
            self.__random_state, batch = rng.value, self.get_total_train_batch_size(self.args)
            notes = []
            if "optimizer" not in about["keys"]:
                notes.append(f"{checkpoint} has only the model, so the optimizer starts afresh")
            if batch != about["batch"] and not self.args.ignore_data_skip:
                notes.append(
                    f"A step had {about['batch']} samples and now has {batch}, so the run goes on "
                    "at another place in the data; make up for it with gradient_accumulation_steps"
                )
            issue_warnings(notes)
        # In our folders this finds nothing, but a subclass may.
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self.__random_state is not None:
            RandomState().load_state_dict(self.__random_state)

    def _load_best_model(self) -> None:
        folder = str(self.state.best_model_checkpoint)
        if about := self.__about(folder):
            self.__load({}, folder, about)
        elif not self.__load_stock_weights(folder):
            super()._load_best_model()

    def __load(self, objects: dict[str, Any], folder: str, about: Mapping[str, Any]) -> None:
        model, names = bare_model(self), about["weights"]
        if names is not None and not getattr(model, "peft_config", None):
            raise CheckpointLayoutError(
                f"{folder} holds only PEFT adapters, and the model has none"
            )
        with limited_to(model, None if names is None else {*names, *trainable_names(model)}):
            load({"model": model, **objects}, folder, timeout=self.__timeout())

    def __load_stock_weights(self, folder: str) -> bool:
        """The stock Trainer stores experts one by one, but would look for them fused."""
        model = bare_model(self)
        is_plain = isinstance(model, PreTrainedModel) and not (
            getattr(model, "peft_config", None) or getattr(model, "hf_quantizer", None)
        )
        if is_plain and any(map(self.__open(folder).size, WEIGHT_FILES)):
            load_pretrained(model, Path(folder), timeout=self.__timeout())
            return True
        return False

    def __choose(self, wanted: Any) -> Any:
        """The folder to resume from, with a state file that belongs to its checkpoint."""

        def choose() -> tuple[Any, list[str]]:
            folder: Any = wanted if wanted is True else os.fspath(wanted)
            notes: list[str] = []
            root = str(self.args.output_dir if folder is True else Path(folder).parent)
            folders = OutputDir(root, self.__timeout())
            if steps := folders.numbers():
                # `get_last_checkpoint` gives the highest number, finished or not.
                is_last = folder is not True and Path(folder).name == f"{PREFIX}{steps[-1]}"
                if folder is True or (is_last and folders.status(steps[-1]) == "unfinished"):
                    folder, notes = folders.newest()
            if isinstance(folder, str) and (about := self.__about(folder)):
                write_files(self.__open(folder), {TRAINER_STATE_NAME: about["state"]})
            return folder, notes

        with CollectiveCall(None, "choose a checkpoint", self.__timeout()) as call:
            folder, notes = call.run_on_first("looking for checkpoints", choose)
        issue_warnings(notes)
        return folder

    def __timeout(self) -> Any:
        return self.checkpoint_options.get("timeout", self.args.ddp_timeout)

    def __open(self, folder: str) -> GuardedStore:
        return open_store(folder, None, self.__timeout())

    def __about(self, folder: str) -> dict[str, Any] | None:
        """What our Trainer noted in a checkpoint. None for any other folder."""
        if not holds_checkpoint(self.__open(folder)):
            return None
        opened = open_checkpoint(folder, common_tensors=True, timeout=self.__timeout())
        return (load_content_metadata(preloaded_state_dict=opened.read_common()) or {}).get(_ABOUT)


class Trainer(TrainerMixin):
    """Takes the place of transformers' Trainer, with the same arguments."""
