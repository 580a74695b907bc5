"""One seed, really run and put to precision_lab. A trial is a dictionary that JSON can hold."""

import time

from tests.differential import claims, real
from tests.differential.checks import PASSES, is_sound
from tests.differential.faults import MARK
from tests.differential.programs import FRAMEWORKS, disguised, planted_program, random_program
from tests.differential.sources import imported, source

KINDS = [*FRAMEWORKS, *(f"planted_{framework}" for framework in FRAMEWORKS)]


def trial(kind, seed):
    """Its `answers` are empty where the program proves nothing: FP32 fails too, or a planted fault is not confirmed."""
    started = time.process_time()
    framework = kind.removeprefix("planted_")
    found = _of_random(seed, framework) if kind == framework else _of_planted(seed, framework)
    return {"kind": kind, "seed": seed, **found, "cpu_seconds": time.process_time() - started}


def programs_of(kind, seed):
    framework = kind.removeprefix("planted_")
    if kind != framework:
        return [planted_program(seed, framework)[0]]
    program = random_program(seed, framework)
    return [program, disguised(program)]


def _of_random(seed, framework):
    program = random_program(seed, framework)
    found = _really_run(program)
    if found["real_error"] is None:
        return found | {"answers": []}
    if framework == "torch" and program.backward:
        question = claims.scaled
    else:
        question = claims.audited if seed % 5 == 0 else claims.compared
    answers = [_answer(question, program)]
    # A disguise has most to hide where the plain program fails, so to save time only some that pass are asked again.
    if answers[0]["verdict"] not in PASSES or seed % 4 == 0:
        answers.append(_answer(question, disguised(program)))
    return found | {"answers": answers}


def _of_planted(seed, framework):
    program, cured, fault = planted_program(seed, framework)
    found, once_cured = _really_run(program), _really_run(cured)
    if found["real_error"] is None or is_sound(found) or not is_sound(once_cured):
        return found | {"answers": []}
    (number,) = (number for number, line in enumerate(source(program).splitlines(), 1) if line.endswith(MARK))
    line = f"{program.naming.path}:{number}"
    planted = {"fault": fault.step.kind, "line": line, "phase": fault.phase, "iteration": fault.iteration}
    return found | {"planted": planted, "answers": [_answer(claims.audited, program)]}


def _really_run(program):
    with imported(program) as module:
        error = real.real_error(program, module)
    steps = [step.kind for step in program.steps]
    return {"steps": steps, "regime": program.regime, "backward": program.backward, "real_error": error}


def _answer(question, program):
    with imported(program) as module:
        started = time.process_time()
        answer = question(program, module)
        answer |= {"question": question.__name__, "cpu_seconds": time.process_time() - started}
        if answer["verdict"] == "usable":
            gradients = real.outputs(program, module, program.format, answer["loss_scale"])
            answer["is_really_finite"] = real.are_finite(gradients)
    return answer
