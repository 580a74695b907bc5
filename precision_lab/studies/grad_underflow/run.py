from precision_lab.data.sizes import TRAINING_WINDOW_TOKENS
from precision_lab.data.windows import Window, count_predicted, count_targets, make_batches
from precision_lab.errors import InputError
from precision_lab.gradients.backward import Share, StepGradients
from precision_lab.gradients.passes import pass_of
from precision_lab.gradients.staged import StagedBackward
from precision_lab.models.checkpoint import Blueprint
from precision_lab.models.staged import opening_stream, read_weights
from precision_lab.profiling.footprints import check_underflow
from precision_lab.questions.underflow import underflow
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.commands import TEXT_KEYS, next_step
from precision_lab.studies.grad_underflow.keys import Config
from precision_lab.studies.inputs import open_inputs, with_modules
from precision_lab.subjects.subject import Loss
from precision_lab.wording.underflow import answer, brief, details, display


def run(config: Config, context: Context) -> Outcome:
    inputs = open_inputs(config.model, config.text_spec, config.seq_len, check=_has_a_loss, backend=context.backend)
    pretrained, batches = inputs.pretrained, make_batches(inputs.windows, config.batch_tokens)
    targets = count_predicted(inputs.windows)
    check_underflow(pretrained, context.backend, config.regimes[1:], batches)
    backward = StagedBackward(pretrained, context.backend)
    backward.check(*config.regimes)
    step = StepGradients(
        backward,
        context.backend.partitioner.put_weights(read_weights(pretrained)),
        [Share(count_targets(batch.targets) / targets, (opening_stream(batch), batch.targets)) for batch in batches],
    )
    found = underflow(
        Loss(step, lambda regime: [pass_of(step, regime)]),
        formats=config.formats,
        regimes=config.regimes[1:],
        scales=config.loss_scales,
        max_lost=config.max_lost,
        progress=context.progress,
    )
    tables, loss = found.tables, found.loss
    tables = {name: with_modules(table, pretrained) if "scope" in table else table for name, table in tables.items()}
    purpose = "see whether that changes what the model learns"
    # A short text would leave nothing to hold out, and training has windows of its own length.
    is_long = len(inputs.windows) > 1 and targets > 2 * TRAINING_WINDOW_TOKENS
    leaving = ("max_tokens", "seq_len") if is_long else TEXT_KEYS
    training = next_step(purpose, "finetune", config, leaving=leaving, regimes=["bf16", "fp16", "fp16_scaled"])
    return Outcome(
        tables=tables,
        display=display(tables["summary"]),
        brief=brief(tables["summary"]),
        answer=answer(tables, config.max_lost),
        details=details(tables),
        next_steps=[training] if pretrained.is_trainable else [],
        notes=[
            f"The mean next-token loss is {loss:.4f} nats over {targets:,} tokens. "
            "More tokens make activation gradients smaller."
        ],
        identity=inputs.identity_with(scored_tokens=targets) | {"loss": loss},
        trains=True,
    )


def _has_a_loss(windows: list[Window], blueprint: Blueprint) -> None:
    if not count_predicted(windows):
        raise InputError("No token has another after it, so there is no loss. Give a longer text, or raise max_tokens.")
