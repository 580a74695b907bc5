import dataclasses

from precision_lab.profiling.costs import count_weights
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.format_ladder.findings import display
from precision_lab.studies.format_ladder.keys import Config
from precision_lab.studies.inputs import open_inputs
from precision_lab.studies.kl_vs_fp32.run import compare


def run(config: Config, context: Context) -> Outcome:
    inputs = open_inputs(config.model, config.text_spec, config.seq_len)
    outcome = compare(config, inputs, context)
    summary, costs = outcome.tables["summary"].copy(), count_weights(inputs.pretrained)
    summary.insert(1, "bits_per_value", list(map(costs.bits_per_value, config.regimes)))
    return dataclasses.replace(outcome, tables={**outcome.tables, "summary": summary}, display=display(summary))
