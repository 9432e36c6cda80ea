"""Our Trainer, with the stock one as the control."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import AutoTokenizer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import dist_ckpt
from dist_ckpt import CheckpointCorruptError, CheckpointingException, CheckpointLayoutError
from dist_ckpt.huggingface import Trainer, TrainerMixin, load_pretrained
from tests.support.helpers import data_files, needs_full_fsdp2
from tests.support.pretrained import SMOL, differing, on_meta, tiny, weights
from tests.support.ranks import DIED, Ranks
from tests.support.trainers import (
    DATA,
    KillWriter,
    Recorder,
    arguments,
    as_under_torchrun,
    build,
    folders,
    run,
)

pytestmark = [needs_full_fsdp2, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def worlds():
    """Apart from other tests' ranks, since accelerate leaves state behind."""
    running = {}

    def world(size):
        if size in running and not running[size].usable:
            running.pop(size).close()
        return running.get(size) or running.setdefault(size, Ranks(size))

    yield world
    for own in running.values():
        own.close()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    tiny("llama", attention_dropout=0.1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    tiny("qwen3_moe", attention_dropout=0.1).save_pretrained(folder)
    return folder


def assert_goes_on_alike(resumed, whole, start):
    assert list(resumed) == list(range(start, max(whole) + 1))
    assert {step: differing(resumed[step], whole[step]) for step in resumed} == {
        step: [] for step in resumed
    }
    assert differing(whole[start], whole[max(whole)])


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "accelerate", "lora", "accelerate lora"])
def test_a_resumed_run_equals_the_whole_one_and_another_size_gets_its_state(
    worlds, dense, experts, path, mode
):
    source = dense if "lora" in mode or mode == "ddp" else experts
    whole, _ = worlds(2).run(run, source, path, mode)[0]
    control, _ = worlds(2).run(run, source, path / "stock", mode, stock=True, save_strategy="no")[0]
    assert_goes_on_alike(whole, control, 0)
    assert folders(path) == [3, 6, 8]

    resumed, messages = worlds(2).run(run, source, path / "a", mode, path / "checkpoint-3")[0]
    assert_goes_on_alike(resumed, whole, 3)
    assert messages == []

    resized, messages = worlds(3).run(run, source, path / "b", mode, path / "checkpoint-6")[0]
    assert differing(resized[6], whole[6]) == []
    assert ["'rng'" in message for message in messages] == [True]


def test_three_ranks_resume_exactly_at_the_end_of_an_epoch(worlds, dense, path):
    whole, _ = worlds(3).run(run, dense, path, save_steps=5)[0]
    shutil.rmtree(path / "checkpoint-8")
    assert_goes_on_alike(worlds(3).run(run, dense, path, "ddp", True)[0][0], whole, 5)


def test_one_process_takes_up_a_sharded_run_and_hears_of_another_batch(worlds, experts, path):
    whole, _ = worlds(2).run(run, experts, path, "fsdp", max_steps=3)[0]
    alone, messages = run(None, experts, path, resume=True, gradient_accumulation_steps=1)
    assert differing(alone[3], whole[3]) == []
    assert "had 12 samples and now has 2" in messages[-1]


@pytest.mark.parametrize("mode", ["plain", "lora", "experts"])
def test_the_stock_trainers_folders_are_resumed_and_rotated(dense, experts, path, mode):
    source = experts if mode == "experts" else dense
    whole, _ = run(None, source, path, mode, stock=True)
    shutil.rmtree(path / "checkpoint-8")
    (path / "checkpoint-6/trainer_state.json").unlink()  # As if it was killed before the end.
    resumed, [message] = run(None, source, path, mode, True, save_total_limit=2)
    assert_goes_on_alike(resumed, whole, 3)
    assert "checkpoint-6 is unfinished" in message
    assert sorted(os.listdir(path)) == ["checkpoint-6", "checkpoint-8"]


@pytest.mark.parametrize("mode", ["ddp", "accelerate"])
def test_the_stock_trainers_folders_of_several_ranks_are_resumed(worlds, dense, path, mode):
    whole, _ = worlds(2).run(run, dense, path, mode, stock=True)[0]
    resumed, _ = worlds(2).run(run, dense, path, mode, path / "checkpoint-3")[0]
    assert_goes_on_alike(resumed, whole, 3)


def die_while_saving(rank, source, output):
    recorder = Recorder()

    def die():
        torch.save(recorder.states[3], output / "expected.pt")
        os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [recorder, KillWriter(4, then=die)]
    build(source, output, callbacks=callbacks, save_steps=1, save_total_limit=1).train()


def test_training_goes_on_during_a_save_and_a_kill_then_loses_nothing(dense, path):
    with Ranks(1) as doomed:
        doomed.start(die_while_saving, dense, path)
        assert doomed.collect(200) == [(False, DIED)]
    assert folders(path) == [3, 4]
    (path / "checkpoint-3/trainer_state.json").write_text("")  # As a power cut may leave it.
    for wanted in (get_last_checkpoint(path), True):
        resumed, [message] = run(None, dense, path, resume=wanted, save_strategy="no")
        assert "checkpoint-4 is unfinished" in message
        assert differing(resumed[3], torch.load(path / "expected.pt")) == []
        assert list(resumed) == [3, 4, 5, 6, 7, 8]
    run(None, dense, path, resume=True, save_total_limit=1)
    assert folders(path) == [8]


def test_damaged_and_unfinished_folders_are_passed_over(dense, path):
    path.mkdir()
    with pytest.raises(ValueError, match="No valid checkpoint"):
        run(None, dense, path, resume=True)
    (path / "checkpoint-3").mkdir()
    whole, [message] = run(None, dense, path, resume=True)
    assert "from scratch" in message and min(whole) == 0
    for step in (8, 6):
        data_files(path / f"checkpoint-{step}")[0].unlink()
    resumed, [message] = run(None, dense, path, resume=True, save_strategy="no")
    assert_goes_on_alike(resumed, whole, 3)
    assert "checkpoint-8 is damaged" in message
    data_files(path / "checkpoint-3")[0].unlink()
    with pytest.raises(CheckpointCorruptError):
        run(None, dense, path, resume=True)


def keep_the_best(rank, source, output, mode, limit, stock=False):
    as_under_torchrun(rank)
    recorder, scores = Recorder(), iter([5, 1, 4, 3, 2, 6, 7, 8])
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "stock": stock}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "error"}
    settings |= {"greater_is_better": False, "save_total_limit": limit}
    trainer = build(source, output, mode, callbacks=[recorder], **settings)
    trainer.compute_metrics = lambda _: {"error": next(scores)}
    trainer.train()
    found = weights(trainer.model)
    assert differing(found, {name: recorder.states[2][name] for name in found}) == []
    return folders(output), os.path.basename(trainer.state.best_model_checkpoint)


@pytest.mark.parametrize(("mode", "limit"), [("ddp", 1), ("fsdp", 2), ("accelerate lora", 3)])
def test_the_best_is_kept_and_loaded_as_by_the_stock_trainer(worlds, dense, tmp_path, mode, limit):
    expected = worlds(2).run(keep_the_best, dense, tmp_path / "stock", "ddp", limit, True)[0]
    assert expected == ({1: [2], 2: [2, 8], 3: [2, 7, 8]}[limit], "checkpoint-2")
    assert worlds(2).run(keep_the_best, dense, tmp_path / "ours", mode, limit)[0] == expected


def fail_to_save(rank, source, output):
    as_under_torchrun(rank)
    trainer = build(source, output, save_total_limit=1)
    trainer.train()


def test_a_failed_save_raises_on_all_ranks_and_displaces_nothing(worlds, dense, path):
    path.mkdir()
    (path / "checkpoint-6").write_text("A file in the folder's place")
    assert "checkpoint-6" in worlds(2).fail(CheckpointingException, fail_to_save, dense, path)
    assert dist_ckpt.check_is_distributed_checkpoint(path / "checkpoint-3")


def test_a_save_that_fails_in_the_background_ends_the_run(dense, path):
    settings = {"save_steps": 2, "max_steps": 5, "save_total_limit": 1}
    trainer = build(dense, path, callbacks=[KillWriter(4)], **settings)
    with pytest.raises(CheckpointingException):
        trainer.train()
    assert dist_ckpt.check_is_distributed_checkpoint(path / "checkpoint-2")
    assert not dist_ckpt.check_is_distributed_checkpoint(path / "checkpoint-4")


class Upload(TrainerCallback):
    def on_save(self, args, state, control, **_):
        name = f"checkpoint-{state.global_step}"
        shutil.copytree(f"{args.output_dir}/{name}", f"{args.output_dir}-copy/{name}")


def test_a_callback_finds_a_whole_folder_which_also_serves_as_a_model(experts, path):
    recorder = Recorder()
    build(experts, path, callbacks=[recorder, Upload()]).train()
    copied = path.with_name(f"{path.name}-copy") / "checkpoint-3"
    assert json.loads((copied / "trainer_state.json").read_text())["global_step"] == 3
    load_pretrained(model := on_meta(copied), copied)
    found = weights(model)
    assert differing(found, {name: recorder.states[3][name] for name in found}) == []


def test_a_step_may_be_saved_twice_or_by_hand_or_without_the_optimizer(dense, path):
    trainer = build(dense, path, save_strategy="epoch", max_steps=5, save_only_model=True)
    trainer.train()
    trainer._save_checkpoint(trainer.model, None)
    assert all(k.startswith("model.") for k in dist_ckpt.load_plain_tensors(path / "checkpoint-5"))
    resumed, [message] = run(None, dense, path, resume=True)
    assert "starts afresh" in message
    assert differing(resumed[5], weights(trainer.model) | {"lr": resumed[5]["lr"]}) == []


def test_a_scaler_is_restored(dense, path):
    def scale_after(steps, resume):
        trainer = build(dense, path, max_steps=steps)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0, growth_interval=2)
        trainer.train(resume)
        return trainer.accelerator.scaler.get_scale()

    assert (scale_after(3, None), scale_after(4, True)) == (4, 8)


def test_with_peft_only_the_adapters_are_stored(dense, path):
    run(None, dense, path, "lora", max_steps=1)
    assert all("lora_" in key for key in dist_ckpt.load_plain_tensors(path / "checkpoint-1"))
    with pytest.raises(CheckpointLayoutError, match="only PEFT adapters"):
        run(None, dense, path, resume=True)


def fine_tune_with_trl(rank, source, output, is_first, resume):
    import datasets
    import peft
    import trl

    as_under_torchrun(rank)

    class Mine(*[trl.SFTTrainer, TrainerMixin][:: -1 if is_first else 1]):
        pass

    transformers.set_seed(0)
    recorder = Recorder()
    Mine(
        model=str(source),
        args=arguments(output, trl.SFTConfig, save_total_limit=3, max_steps=5),
        train_dataset=datasets.Dataset.from_dict({"text": [f"{n} and {n + 1}" for n in range(60)]}),
        peft_config=peft.LoraConfig(r=4, lora_dropout=0.1) if is_first else None,
        callbacks=[recorder],
    ).train(resume_from_checkpoint=resume)
    return recorder.states if rank == 0 else None


@pytest.mark.parametrize("is_first", [False, True])
def test_the_mixin_serves_trl_in_either_order(worlds, tmp_path, path, is_first):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tiny("llama", vocab_size=len(tokenizer), attention_dropout=0.1).save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    whole = worlds(2).run(fine_tune_with_trl, tmp_path / "m", path, is_first, None)[0]
    assert (path / "README.md").exists()  # TRL's own `_save_checkpoint` has run.
    assert AutoTokenizer.from_pretrained(path / "checkpoint-3")("a b") == tokenizer("a b")
    assert dist_ckpt.check_is_distributed_checkpoint(path / "checkpoint-3")
    shutil.rmtree(path / "checkpoint-5")
    resumed = worlds(2).run(fine_tune_with_trl, tmp_path / "m", path, is_first, True)[0]
    assert_goes_on_alike(resumed, whole, 3)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("deepspeed", {"zero_optimization": {"stage": 3}}, "DeepSpeed"),
        ("save_on_each_node", True, "one output_dir"),
        ("push_to_hub", True, "hub_strategy"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_set_up(path, name, value, message):
    args = arguments(path)
    setattr(args, name, value)  # Late, since transformers would import DeepSpeed.
    with pytest.raises(CheckpointingException, match=message):
        Trainer(tiny("llama"), args, train_dataset=DATA)
    assert not path.exists()


def test_a_launchers_choice_and_a_wrong_order_of_bases_are_refused(path):
    class Launched(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.is_fsdp_enabled = True
            state = SimpleNamespace(
                fsdp_plugin=SimpleNamespace(fsdp_version=1), distributed_type=""
            )
            self.accelerator = SimpleNamespace(state=state)

    class WithAverage(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    for base, message in {Launched: "FSDP version 1", WithAverage: "TrainerMixin last"}.items():
        with pytest.raises(CheckpointingException, match=message):
            type("Mine", (TrainerMixin, base), {})(tiny("llama"), arguments(path))
