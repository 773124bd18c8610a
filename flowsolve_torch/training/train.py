"""Training a flow on data."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from torch import nn
from torch.utils.data import DataLoader

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.metadata import Metadata
from flowsolve.equations.schedules import Schedule
from flowsolve_torch.models.built_in import built_in
from flowsolve_torch.models.conditions import encode_uncond
from flowsolve_torch.models.unet import UNet
from flowsolve_torch.training.conditioning import AcceptedConditions, resolve_mask
from flowsolve_torch.training.config import TrainingConfig, TrainOptions, make_config
from flowsolve_torch.training.data import BatchParser, BatchSource, Data, Table, as_batch_source
from flowsolve_torch.training.fingerprints import (
    Fingerprint,
    config_fingerprint,
    example_batch,
    kwargs_fingerprint,
    network_fingerprint,
)
from flowsolve_torch.training.history import History
from flowsolve_torch.training.inputs import Conditions, Folder, Rows, check_option_names
from flowsolve_torch.training.loop import (
    Stage,
    Validation,
    fit,
)
from flowsolve_torch.training.objective import UNCOND_SHARE, Objective
from flowsolve_torch.training.optimizers import check_trainable, default_optimizer
from flowsolve_torch.training.pairs import Pairs
from flowsolve_torch.training.resume import (
    check_resume,
    claim_folder,
    initial_output,
    is_run_of_0_2,
    original_steps,
)
from flowsolve_torch.training.sources import Source, SourceLike, starts_at_gaussian
from flowsolve_torch.training.targets import Target
from flowsolve_torch.training.trainable import Trainable

_SKETCHED_DRAWS = 4  # fixed by the folders that exist


def train(
    net: nn.Module | FlowODE,
    data: Data,
    *,
    steps: int = 6000,
    conditions: Conditions | None = None,
    kwargs: Conditions | None = None,
    key: str | None = None,
    mask: str | Rows | None = None,
    schedule: str | Schedule | None = None,
    prediction: str | None = None,
    source: SourceLike | None = None,
    coupling: str = "independent",
    uncond: Conditions | None = None,
    uncond_share: float = UNCOND_SHARE,
    check_scale: bool = True,
    out: Folder = None,
    resume: bool = False,
    **options: Unpack[TrainOptions],
) -> History:
    """Train `net(x, t, **conditions)` in place, by minimising `flow_loss`.

    The network ends in eval mode, with the moving average of its weights. It remembers its
    schedule, prediction, `uncond` and sample shape, so later calls need not be told them again.

    Args:
        net: The network. t has one entry for each sample, and runs from 0 (noise) to 1 (data).
            Or what `wrap` or `from_diffusers` returns. Its network is then trained in place, and
            keeps its own timestep, sign, schedule, prediction and `uncond`.
        data: A tensor, an array, a dict of them, or `Pairs`. Or a Dataset or DataLoader whose
            items are x, (x, label), (x, {name: condition}) or a dict.
        steps: The number of optimizer steps.
        conditions: For a tensor or array, the network's keyword arguments, with one row for each
            sample.
        kwargs: Keyword arguments that are the same in every call, such as Flux's `img_ids`. A
            tensor of a single row is repeated for each sample.
        key: The name of the samples in a dict, whose other entries are conditions. By default
            "data", "x", or the one entry that the network does not take.
        mask: True where the data is real and false in padding, or the name of such a condition.
        schedule: The noise schedule, as in `flow_loss`.
        prediction: What the network predicts, as in `flow_loss`.
        source: Where paths start, in place of Gaussian noise: samples, a Dataset, a torch
            Distribution, or a function from a count to that many samples.
        coupling: "independent", "ot" for minibatch optimal transport, or "given" if the items are
            (noise, x, ...) or have an entry "noise".
        uncond: The null conditions for classifier-free guidance, as in `wrap`.
        uncond_share: The fraction of the samples that are given the null conditions.
        check_scale: Whether to raise for data that is far from unit scale.
        out: A folder for checkpoints and the result. Repeating the call resumes the run, or loads
            its result. With more steps it extends a finished run.
        resume: Not needed to resume: repeating the call does that. True says that a run in `out`
            is this one, as far as that cannot be checked: for a Dataset, a DataLoader, a function,
            or a network with other initial weights. Other settings or other arrays still raise.
        batch_size: The samples in one batch, over all processes. 256, or a DataLoader's own.
        accumulate: The number of batches in one step, by default 1.
        optimizer: "muon", "adamw", or a function from the list of weights to a torch optimizer.
            By default "muon" for a `UNet`, and "adamw" for any other network.
        learning_rate: The peak rate. By default 0.004 for Muon, 2 / max(256, the largest fan-in)
            for AdamW, or the rate of your optimizer.
        times: How t is drawn, as in `flow_loss`. By default "uniform", or "early-logit-normal"
            for a `UNet` that learns a rectified flow from noise. A wrapped rectified flow with a
            `shift` moves a named distribution as it moves its grid.
        loss: How the error is measured, as in `flow_loss`. By default "mse".
        weight_decay: That of a named optimizer, on matrices and kernels. By default 0.05.
        ema: The decay of the moving average of the weights, by default 0.99. 0 turns it off.
        seed: Fixes the order of the data, the noise, t and dropout. By default 0.
        validation: Held-out data, in any form of `data` or as (x, conditions). Or a function from
            the network to a number.
        validate_every: The steps between scores. By default a tenth of `steps`, and at most 1000.
        checkpoint_every: The steps between checkpoints, by default 1000.
        log_with: Accelerate's trackers, by name or as objects.
        progress: Whether to show a progress bar on a terminal. By default true.
        callback: Called with (step, loss) after each step, and with `history` if it requires that
            argument. It ends the run by raising StopIteration.

    Returns:
        The loss of each step, and the validation scores.

    Raises:
        ValueError: If the data or an option is invalid, or `out` holds another run, or may hold
            one and `resume` is false.
        TypeError: If an option is unknown, or an argument has the wrong type.
        FileExistsError: If `out` holds other files, or another run is working in it.
        FloatingPointError: If the loss is not finite. The last checkpoint stays as it was.

    Example:
        >>> import torch
        >>> import flowsolve as fs
        >>> import flowsolve_torch as ft
        >>> net = ft.MLP(dim=2, width=8, depth=1)
        >>> history = ft.train(net, torch.randn(64, 2), steps=5)
        >>> history.steps
        5
        >>> fs.solve(ft.wrap(net), torch.randn(3, 2), steps=4).x.shape
        torch.Size([3, 2])
    """
    trainable = Trainable.of(net, kwargs)
    net = trainable.net
    check_trainable(net)
    check_option_names(options, TrainOptions)
    check_resume(resume)
    if isinstance(data, DataLoader):
        loader_batch_size = data.batch_size or TrainingConfig.batch_size
        if options.setdefault("batch_size", loader_batch_size) != loader_batch_size:
            raise ValueError("a DataLoader has its own batch size; leave batch_size= out")
    is_paired = isinstance(data, Pairs) or coupling == "given"
    if is_paired and (source is not None or coupling == "ot"):
        raise ValueError('pairs hold their own starting points; leave out source= and "ot"')

    target = _target(trainable, schedule, prediction)
    is_of_0_2 = is_run_of_0_2(out)
    learns_from_noise = target.is_rectified_velocity and not is_paired and source is None
    if isinstance(built_in(net), UNet) and learns_from_noise and not is_of_0_2:
        options.setdefault("times", "early-logit-normal")
    optimizer = "adamw" if is_of_0_2 else default_optimizer(net)
    config = make_config(steps, options, optimizer, trainable.shift)

    padding, conditions = resolve_mask(mask, net, conditions)
    objective = Objective(
        config.times,
        config.loss,
        target=target,
        mask=padding,
        coupling=coupling,
        uncond=trainable.uncond if uncond is None else uncond,
        uncond_share=uncond_share,
    )
    parser = BatchParser(AcceptedConditions.of(net), key, padding.name, is_paired)
    batches = as_batch_source(data, conditions, config.batch_size, parser)
    starts = None if source is None else Source(source)

    has_validation = config.validation is not None
    stage = Stage(
        "train",
        make_data=lambda: batches,
        objective=objective,
        metadata=trainable.metadata(target)
        | _metadata(objective, batches, starts, config.batch_size),
        validation=Validation(config, objective, parser, starts) if has_validation else None,
        source=starts,
        checks_scale=check_scale,
    )
    if out is None:
        return fit(trainable, stage, config, None)

    folder = Path(out)
    config_before_extension = replace(config, steps=original_steps(folder, config.steps))
    fingerprint = _fingerprint(net, config_before_extension, objective, starts)
    fingerprint |= batches.fingerprint() | kwargs_fingerprint(trainable.kwargs)

    # A dataset is not read for an example. Its run needs resume=True in any case.
    if isinstance(batches, Table):
        example = example_batch(batches.example(), config, padding)
        stage = replace(stage, example=example)
        fingerprint |= Fingerprint(
            initial_output=initial_output(net, trainable.model, example, folder)
        )

    with claim_folder(folder, "train", fingerprint, resume):
        return fit(trainable, stage, config, folder)


def _target(
    trainable: Trainable, schedule: str | Schedule | None, prediction: str | None
) -> Target:
    """Return what the network is to predict, or raise if `train` cannot teach it that."""
    if trainable.is_flow_map:
        raise ValueError('a network of two times is trained by distill(sample_steps="any")')
    if trainable.pretrained is None:
        return Target.of(trainable.net, schedule, prediction)
    if schedule or prediction:
        raise ValueError("a wrapped network has its schedule and prediction; leave them out here")
    return Target(trainable.pretrained)


def _metadata(
    objective: Objective, batches: BatchSource, source: Source | None, batch_size: int
) -> Metadata:
    """Return what the network must remember of its conditions and its source."""
    metadata = Metadata()
    if objective.uncond:
        metadata["uncond"] = encode_uncond(objective.uncond)

    if isinstance(batches, Pairs):
        has_own_source = batches.has_own_source()
    elif objective.coupling == "given":
        # A dataset's noise is not read to find out. `make_pairs` will then ask for source=.
        has_own_source = not (
            isinstance(batches, Table) and starts_at_gaussian(batches, batch_size)
        )
    else:
        has_own_source = source is not None and not source.is_gaussian
    if has_own_source:
        metadata["own_source"] = True
    return metadata


def _fingerprint(
    net: nn.Module, config: TrainingConfig, objective: Objective, source: Source | None
) -> Fingerprint:
    """Return all that decides the result, apart from the data and the initial weights."""
    fingerprint = network_fingerprint(net)
    fingerprint |= config_fingerprint(config, net, objective.mask)
    fingerprint |= objective.fingerprint()
    if source is None:
        return fingerprint | Fingerprint({"source": None})
    return fingerprint | source.fingerprint(_SKETCHED_DRAWS)
