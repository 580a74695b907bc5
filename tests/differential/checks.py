"""Where what precision_lab said of a trial departs from what really happened."""

from tests.differential.claims import BUDGET

PASSES = ("safe", "usable")


def is_sound(trial):
    return trial["real_error"] is not None and trial["real_error"] <= BUDGET


def verdicts(trial):
    """That of the plain program, and then that of its disguise, if it was asked."""
    return [answer["verdict"] for answer in trial["answers"]]


def is_falsely_safe(trial):
    return not is_sound(trial) and "safe" in verdicts(trial)


def is_falsely_tight(trial):
    return not is_sound(trial) and "tight" in verdicts(trial)


def is_falsely_usable(trial):
    return any(answer["verdict"] == "usable" and not answer["is_really_finite"] for answer in trial["answers"])


def is_safe_only_in_disguise(trial):
    return verdicts(trial)[0] not in PASSES and verdicts(trial)[-1] in PASSES


def is_safe_only_undisguised(trial):
    """Taking a disguise off is a renaming too."""
    return verdicts(trial)[0] in PASSES and verdicts(trial)[-1] not in PASSES


def has_crashed(trial):
    return "crash" in verdicts(trial)


def is_needlessly_unverified(trial):
    return is_sound(trial) and "unverified" in verdicts(trial)


def is_needlessly_failed(trial):
    return is_sound(trial) and not {"degraded", "broken"}.isdisjoint(verdicts(trial))


def is_needlessly_unusable(trial):
    return is_sound(trial) and "unusable" in verdicts(trial)


def misses_the_line(trial):
    return not str(trial["answers"][0].get("first_line")).endswith(trial["planted"]["line"])


def misses_the_phase(trial):
    return trial["answers"][0].get("first_phase") != trial["planted"]["phase"]


def misses_the_pass(trial):
    iteration = trial["planted"]["iteration"]
    return iteration is not None and trial["answers"][0].get("first_iteration") != iteration


NEVER = [
    is_falsely_safe,
    is_falsely_tight,
    is_falsely_usable,
    is_safe_only_in_disguise,
    is_safe_only_undisguised,
    has_crashed,
]
