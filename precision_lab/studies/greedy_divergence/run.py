from collections.abc import Mapping, Sequence

import pandas as pd

from precision_lab.analysis.greedy import NO_TOKEN, Continuation, against_reference, by_pair, summarise
from precision_lab.data.prompts import cut_prompts, leave_room
from precision_lab.data.windows import Window
from precision_lab.models.checkpoint import Blueprint, Checkpoint
from precision_lab.models.stored.source import GENERATION_CONFIG
from precision_lab.streaming.continuing import slots_for
from precision_lab.streaming.generation import continue_greedily
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.greedy_divergence.findings import brief, display, findings, next_steps, notes
from precision_lab.studies.greedy_divergence.keys import Config
from precision_lab.studies.inputs import Inputs, about_decoding, open_inputs
from precision_lab.wording.verdicts import about_caches


def run(config: Config, context: Context) -> Outcome:
    def check(prompts: list[Window], blueprint: Blueprint) -> None:
        leave_room(prompts, config.new_tokens, blueprint.max_positions, unread=1)

    inputs = open_inputs(
        config.model,
        config.text_spec,
        config.seq_len,
        cut_prompts,
        check,
        backend=context.backend,
        first_batch=lambda prompts: (config.batch_sizes[0], slots_for(prompts, config.new_tokens)),
    )
    pretrained, prompts = inputs.pretrained, inputs.windows
    continuations, mismatch = continue_greedily(
        pretrained,
        prompts,
        config.regimes,
        context.backend,
        config.new_tokens,
        config.batch_sizes,
        pretrained.end_tokens(),
        context.progress,
    )
    table, pairs = against_reference(continuations, [prompt.document for prompt in prompts]), by_pair(continuations)
    if config.store_tokens:
        table = _spell(table, continuations, inputs)
    summary = summarise(table, mismatch)
    return Outcome(
        tables={"summary": summary, "continuations": table, "pairs": pairs, "mismatch": mismatch},
        display=display(summary, pairs),
        brief=brief(summary),
        answer=findings(summary, table),
        cautions=[*about_caches(config.regimes, [each.name for each in config.regimes]), *_doubts(pretrained)],
        next_steps=next_steps(summary, config),
        notes=[*about_decoding(pretrained), *notes(summary)],
        identity=inputs.identity_with(scored_tokens=None) | {"end_tokens": pretrained.end_tokens()},
    )


def _doubts(pretrained: Checkpoint) -> list[str]:
    if not pretrained.source.may_hide(GENERATION_CONFIG):
        return []
    return [
        f"The hub is out of reach and the cache has no {GENERATION_CONFIG}, so the stop tokens are config.json's: "
        f"{pretrained.end_tokens()}. If the model has that file, they may differ. Run once online to fetch it."
    ]


def _spell(table: pd.DataFrame, continuations: Mapping[str, Sequence[Continuation]], inputs: Inputs) -> pd.DataFrame:
    token_ids = [each.tokens[each.tokens != NO_TOKEN].tolist() for made in continuations.values() for each in made]
    prompts = [prompt.text.tolist() for prompt in inputs.windows] * len(continuations)
    return table.assign(
        prompt=inputs.tokenizer.decode_batch(prompts, skip_special_tokens=False),
        text=inputs.tokenizer.decode_batch(token_ids, skip_special_tokens=False),
        token_ids=token_ids,
    )
