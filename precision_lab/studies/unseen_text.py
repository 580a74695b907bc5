"""For a study that chooses on one text, and measures its choice on another."""

from typing import Any, NamedTuple

from precision_lab.data.texts import open_text
from precision_lab.data.windows import Window
from precision_lab.devices.compiler import Backend
from precision_lab.errors import InputError
from precision_lab.studies.inputs import Inputs, open_inputs, other_text
from precision_lab.studies.keys import TextConfig

_CHANCE_LENGTH = 16  # two texts may well share a window of so few tokens


class TwoTexts(NamedTuple):
    inputs: Inputs
    unseen: list[Window]
    about_unseen: dict[str, Any]  # for the manifest


def open_two_texts(config: TextConfig, verify_text: str, backend: Backend) -> TwoTexts:
    verifying = config.text_spec._replace(name=verify_text)
    open_text(*verifying)  # a fault in either text shows before the model loads
    inputs = open_inputs(config.model, config.text_spec, config.seq_len, backend=backend)
    unseen, about_unseen = other_text(inputs, verifying, config.seq_len)
    seen = {window.text.tobytes() for window in inputs.windows}
    if any(window.text.tobytes() in seen for window in unseen if len(window.text) > _CHANCE_LENGTH):
        raise InputError("text and verify_text overlap. Give verify_text= a text that the search does not see.")
    return TwoTexts(inputs, unseen, about_unseen)
