"""What a rank does to find the loss and the raw gradients of a step on records with images."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch

from app.batching.images import ImageAttention
from app.launch.job import prepare_job
from app.model.traits import Architecture, ModelTraits
from app.model.vision import embedding
from app.model.weights.reading import fill, gathered
from app.training.build import build_engine
from app.training.checks import check_start
from app.training.evaluation.loss import LossEvaluator
from tests.helpers import whole_step
from tests.training.failing_rank import failing
from tests.training.gradient_rank import as_if_large, joined
from tests.training.references import adapter_values, made_up_references


def _attending(attention):
    return mock.patch.object(Architecture, "image_attention", attention)


def _without_deepstack(self, *arguments, place=embedding.ImageEmbedder._place):
    args, kwargs = place(self, *arguments)
    return args, {name: value for name, value in kwargs.items() if name != "deepstack_visual_embeds"}


def _without_positions(*arguments, rules=embedding.image_rules):
    return replace(rules(*arguments), positions=None)


OMISSIONS = {
    "sharing by ids": lambda: mock.patch("app.batching.prefix_tree.prefix_keys", lambda sample: sample.input_ids),
    "ordinary positions": lambda: mock.patch("app.training.job.image_rules", _without_positions),
    "no DeepStack": lambda: mock.patch.object(embedding.ImageEmbedder, "_place", _without_deepstack),
    "causal images": lambda: _attending(ImageAttention.no_layers),
    "spans in all layers": lambda: _attending(ImageAttention.all_layers),
}


@as_if_large()
def image_step(config, omission=None, checked=True, fails_in=None, device="cpu"):
    """Return the step's metrics, the evaluation loss, the gradients, and the images that this rank encoded."""
    with ExitStack() as stack:
        if omission is not None:
            stack.enter_context(OMISSIONS[omission]())
        job = prepare_job(config)
        engine = build_engine(job, joined(config.topology, device), job.data.pad_id)
        parameters, corpus = dict(engine.model.named_parameters()), job.data.train
        fill(parameters, adapter_values(engine.model))
        if checked:
            check_start(engine, job.data)
        assert not engine.execution.problems
        if corpus.group_size > 1:
            engine.objective.references = {corpus.digest: made_up_references(corpus).numpy()}
        eval_loss = LossEvaluator(engine, {"": corpus})().metrics["eval_loss"]

        values = []
        counting = ModelTraits(engine.model).patch_embedding.register_forward_pre_hook
        stack.enter_context(counting(lambda _, inputs: values.append(inputs[0].numel() * torch.is_grad_enabled())))
        if fails_in is not None:
            stack.enter_context(failing(fails_in, engine))
        metrics = whole_step(engine, corpus, config.batches)
    gradients = {name: gathered(p.grad).cpu() for name, p in parameters.items() if p.grad is not None}
    return metrics, eval_loss, gradients, sum(values)
