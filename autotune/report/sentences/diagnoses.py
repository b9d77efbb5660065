"""What `explain` says about the stage at fault: the evidence, and what to do."""

from autotune.spec.explanation import Clue, Remedy
from autotune.spec.notices import Topic

SENTENCES: dict[Topic, str] = {
    Clue.WITHIN_BUDGET: "The budget is met: {error}.",
    Clue.WITHIN_NOISE: "Nothing differs by more than fp32's own rounding: {error}.",
    Clue.NO_BUDGET: "That may be small enough for you; {--max-err} says what is.",
    Clue.MODEL_DIFFERS: (
        "The export differs from your reference before any engine is built. The ONNX model "
        "itself, on the CPU: {error}."
    ),
    Clue.BEYOND_ANY_PRECISION: "That is more than any precision explains.",
    Clue.ROUNDED_REFERENCE: "A reference computed in TF32, fp16 or bf16 would differ as much.",
    Clue.NO_BUILD: "an engine to compare with could not be built: {cause}",
    Clue.FP32_DIFFERS: "Even an fp32 engine differs from the ONNX model: {error}.",
    Clue.ENGINE_DIFFERS: "{engine} differs from the reference: {error}.",
    Clue.BEYOND_ROUNDING: "That is far more than its precision explains.",
    Clue.VARIES: "It is unstable: {how}.",
    Clue.FLAG_REPEATS_IT: "A build with the FP16 flag alone, as by trtexec --fp16, errs too.",
    Clue.LOOKING_INSIDE: "Building again, to compare inner tensors",
    Clue.CANNOT_LOOK: "the inner tensors could not be compared: {cause}",
    Clue.CURED_BY_LOOKING: (
        "The error is gone when the inner tensors are watched, which keeps layers apart, so a "
        "fusion causes it."
    ),
    Clue.NO_DEPARTURE: "Of {tensors:count inner tensor}, none departs by itself.",
    Clue.FIRST_DEPARTURE: (
        "The first layer to depart is {layer!r} ({operator}): given its inputs on the GPU, its "
        "relative RMS error is {error:.2g}, and its precision explains {tolerance:.2g}."
    ),
    Clue.FIRST_INVALID: (
        "The first layer to depart is {layer!r} ({operator}): it gives a NaN or an infinity that "
        "its inputs on the GPU do not explain."
    ),
    Clue.OR_UNSEEN: "The fault may lie just before it, in layers not seen: {layers:first 3}.",
    Clue.SQUARE_OVERFLOWS: (
        "Its input reaches {size:.3g}, and a normalisation squares that, which overflows if the "
        "runtime does it in fp16."
    ),
    Clue.MORE_DEPARTURES: "Later ones depart too: {layers:first 3}.",
    Clue.MORE_STRETCHES: (
        "The engine also errs in {stretches:count later part} of the graph, whose layers were not "
        "watched one by one."
    ),
    Clue.REPRO_SAVED: "A graph of {nodes:count node} that still shows the fault is in {folder}.",
    Clue.NO_REPRO: "{--save-repro} wrote nothing, since no new build showed a fault of the runtime",
    Clue.ASSUMED: "With no {--policy}, it is taken to be a plain {precision} build.",
    Clue.UNLIKE_REBUILT: "Rounding could do that, but a new build errs differently: {error}.",
    Clue.NOISE_FLOOR: "That is no more than fp32's own rounding noise for this model.",
    Clue.FIRST_LAYER: "The layer that ranks first is {layer!r}: {detail}.",
    Clue.CURED: (
        "Checked with a build: the advice below leaves {after}, where there was {before}."
    ),
    Clue.PICKS_FLIP: (
        "rounding its scores {scores!r} makes it pick other elements, on sample {samples:first 3}"
    ),
    Clue.PICKS_MAY_FLIP: (
        "its scores {scores!r} are closer than rounding moves them, on sample {samples:first 3}"
    ),
    Clue.MAKES_SCORES: "its rounding moves the scores enough to flip a pick",
    Clue.OUTPUTS_DIFFER: "Your outputs differ from the reference: {error}.",
    Clue.OUTPUTS_LIKE_ROUNDING: "That is no more than reduced precision explains.",
    Clue.ENGINE_IS_CLOSER: "{engine} does not give them on these inputs: {error}.",
    Clue.REPRODUCED: "The model reproduces your outputs on every sample if {slip}.",
    Clue.SEVERAL_SLIPS: "These samples cannot tell whether {slips}.",
    Clue.NO_SLIP: "None of the usual slips reproduces them.",
    Clue.REVERSED_CHANNELS: "the channels of {names:first 3} are reversed, as BGR is to RGB",
    Clue.TIMES_255: "{names:first 3} is 255 times as large, as pixels from 0 to 255 are",
    Clue.OVER_255: "{names:first 3} is divided by 255 once too often",
    Clue.NOT_NORMALISED: "{names:first 3} runs from 0 to 1, without its normalisation",
    Clue.RAW_PIXELS: "{names:first 3} runs from 0 to 255, without its normalisation",
    Clue.NORMALISED_RAW_PIXELS: "{names:first 3} is normalised without first dividing by 255",
    Clue.NORMALISED_AGAIN: "{names:first 3} is normalised once too often",
    Clue.MOVED_AXIS: "the buffer of {names:first 3} has axis {source} in place {target}",
    Clue.MISREAD: "{names:first 3} is written as {written} and read as {read}",
    Clue.SWAPPED: "the buffers of {names:first 4} are bound in another order",
    Clue.EARLIER_SAMPLE: "they are read too early or never updated, and so are an earlier sample's",
    Clue.ZEROS: "{names:first 3} is all zeros, as if it never reached the engine",
    Remedy.EXPORT_AGAIN: (
        "Check that the module was in eval() mode both for the export and for the reference, and "
        "that both had the same weights and the same inputs in the same order."
    ),
    Remedy.REFERENCE_IN_FP32: (
        "Compute the reference in fp32 on the CPU. If it still differs, the export has changed an "
        "operator or a constant."
    ),
    Remedy.AVOID_THE_FAULT: "A search checks every engine that it builds, and avoids the fault.",
    Remedy.CHECK_THE_ENGINE: (
        "Check that the engine was built from this very model, and give its {--policy} if it is "
        "quantised. A search builds one that is checked."
    ),
    Remedy.RAISE: (
        "Raise {layers:first 6} to fp32, or let a search find the fastest mix within a budget."
    ),
    Remedy.TURN_TF32_OFF: "Turn TF32 off, or let a search find the fastest mix within a budget.",
    Remedy.RAISE_WITHOUT_TF32: (
        "Turn TF32 off and raise {layers:first 6} to fp32, or let a search find the fastest mix "
        "within a budget."
    ),
    Remedy.SEARCH: "A search finds the fastest mix of precisions within a budget.",
    Remedy.LOOSEN: "No engine can be relied on to do better, so loosen the budget.",
    Remedy.MEND_THE_CALL: "Mend the code that calls the engine, and check its new outputs.",
    Remedy.USE_GOLDEN_FILES: (
        "Feed your code the raw inputs of golden files. If its outputs are then right, the fault "
        "is in how it prepares its inputs."
    ),
    Remedy.GIVE_THE_ENGINE: (
        "Add {--engine} to rule out your own engine. Then feed your code the raw inputs of golden "
        "files, to tell its buffers from how it prepares its inputs."
    ),
}
