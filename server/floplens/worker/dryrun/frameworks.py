"""Ends the loops that libraries run for a script, each in the way that the library itself provides."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from floplens.worker.dryrun import folding
from floplens.worker.dryrun.folding import Turn
from floplens.worker.dryrun.loops import Loop, Loops


@dataclass
class _MicroBatch:
    turn: Turn
    elements: int
    loss: Tensor
    repeats: int = 1


class Frameworks:
    def __init__(self, loops: Loops) -> None:
        self._loops, self._progress = loops, loops.progress
        self._generating: list[Loop] = []
        self._micro_batches: list[_MicroBatch] = []

    def _loop(self, total: int | None) -> Loop:
        return Loop(self._loops, self._progress.users_line(), total)

    # transformers

    def generate(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._progress.models.open:
            return original(model, *args, **kwargs)
        loop, config = self._loop(None), model.config.get_text_config()
        loop.decoding.generates = True
        if set(getattr(config, "layer_types", None) or ["sliding_attention"]) == {"sliding_attention"}:
            loop.decoding.window = getattr(config, "sliding_window", None)
        self._generating.append(loop)
        try:
            result = original(model, *args, **kwargs)
        finally:
            self._generating.pop()
        loop.close()
        tokens = getattr(result, "sequences", result)
        if loop.skipped and isinstance(tokens, Tensor) and tokens.dim() == 2:
            tokens = torch.cat([tokens, tokens[:, -1:].expand(-1, loop.skipped)], 1)
            if isinstance(result, Tensor):
                return tokens
            result.sequences = tokens
        return result

    def stop_generating(self, original: Any, criteria: Any, tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
        """It is asked after each token."""
        is_done = original(criteria, tokens, *args, **kwargs)
        if not self._generating or not criteria.max_length:
            return is_done
        loop = self._generating[-1]
        if loop.total is None:
            loop.decoding.prompt = tokens.shape[-1] - 1
            loop.total = criteria.max_length - loop.decoding.prompt
        if loop.skipped or not loop.goes_on():
            return torch.ones(is_done.shape, dtype=torch.bool, device=is_done.device)
        if loop.done == loop.total:
            loop.close()
        return is_done

    def end_trainers_step(
        self, original: Any, handler: Any, arguments: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        control = original(handler, arguments, *rest, **kwargs)
        if self._progress.is_over:
            control.should_training_stop = True
            control.should_evaluate |= getattr(arguments, "eval_strategy", "no") == "steps"
        return control

    def train_on_micro_batch(
        self, original: Any, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Of those that a step adds up, it runs the first two, the last, and each that is the largest yet."""
        traced, is_last = self._micro_batches, trainer.accelerator.sync_gradients
        tensors = (
            [each for each in inputs.values() if isinstance(each, Tensor)]
            if isinstance(inputs, Mapping)
            else []
        )
        elements = sum(tensor.numel() for tensor in tensors)
        if len(traced) > 1 and not is_last and 0 < elements <= max(each.elements for each in traced):
            nearest = min(traced[1:], key=lambda each: abs(each.elements - elements))
            nearest.repeats += 1
            if nearest.elements != elements:
                self._progress.assume(
                    "Most micro-batches are timed as the traced one that is nearest in size.",
                    self._progress.users_line(),
                )
            return nearest.loss
        start = self._progress.here()
        loss = original(trainer, model, inputs, *args, **kwargs)
        traced.append(_MicroBatch((start, self._progress.here()), elements, loss))
        while is_last and traced:
            each = traced.pop()
            folding.repeat(self._progress.models, each.turn, each.repeats)
        return loss

    # Accelerate

    def count_micro_batch(self, original: Any, accelerator: Any) -> None:
        original(accelerator)
        if line := self._progress.loop_line():
            state = accelerator.gradient_state
            count = self._loops.counter_at(line, accelerator.step, state.num_steps)
            state._set_sync_gradients(count % state.num_steps == 0)

    # Lightning

    def is_last_micro_batch(self, original: Any, epoch_loop: Any) -> bool:
        trainer, count = epoch_loop.trainer, epoch_loop.batch_progress.current.ready
        period, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
        count = self._loops.accumulation.counter(("lightning", 0), count, period, batches)
        return bool(count % period == 0)

    def clear_gradients(self, original: Any, loop: Any, index: int, *args: Any) -> Any:
        period = loop.trainer.accumulate_grad_batches
        return original(loop, self._loops.accumulation.ahead_of(index, period), *args)

    def end_lightnings_step(self, original: Any, epoch_loop: Any, *args: Any, **kwargs: Any) -> Any:
        epoch_loop.trainer.should_stop |= self._progress.is_over
        return original(epoch_loop, *args, **kwargs)

    # diffusers

    def denoise(
        self, original: Any, pipeline: Any, iterable: Iterable[Any] | None = None, total: int | None = None
    ) -> Any:
        """A pipeline tells its progress bar of each step."""
        bar = original(pipeline, iterable, total)
        loop = self._loop(len(bar))
        loop.decoding.generates = False
        if iterable is not None:
            return self._loops.turns(loop, iter(bar))

        def update(*args: Any) -> None:
            pipeline._interrupt = pipeline._interrupt or not loop.goes_on()

        if hasattr(pipeline, "_interrupt"):
            bar.update = update
        return bar
