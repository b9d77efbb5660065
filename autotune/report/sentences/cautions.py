"""The warnings, and the causes that they cite."""

from autotune.spec.notices import Caution, Topic

SENTENCES: dict[Topic, str] = {
    Caution.SAME_DRAWS: (
        "{draws}. Both sides get the same draws here, which a GPU cannot do. {remedy}"
    ),
    Caution.OTHER_DRAWS: (
        "{draws}; wherever the reference drew others, the difference counts as error"
    ),
    Caution.WIDER_KERNELS: (
        "the runtime runs {layers:first 3} on {precision} kernels, wider than the policy asks, "
        "which may cost speed"
    ),
    Caution.EMPTY_OUTPUT: "{outputs} is empty on every sample, so only its shape is checked",
    Caution.IGNORED_OUTPUTS: "the budget ignores {outputs:first 6}, so any error there passes",
    Caution.RANDOM_INPUTS: (
        "the inputs are random, so the error on real ones may differ. Give real samples with "
        "{--data}"
    ),
    Caution.NOT_PROBED: "ONNX Runtime cannot run this model, so no layer can be probed on the CPU",
    Caution.TIES_UNKNOWN: "ties cannot be told from wrong picks, so none is accepted: {cause}",
    Caution.UNPARSED: (
        "TensorRT-RTX 1.6 cannot parse {operators:first 6}, so on a GPU this model may need a "
        "plugin, another TensorRT or {--backend onnxruntime}"
    ),
    Caution.GPU_SHARED: "another process is using the GPU, so latencies may be too high and uneven",
    Caution.NO_DRY_BUILDS: "TensorRT-RTX cannot build the original, so nothing is built: {cause}",
    Caution.SIMULATED: "this run is SIMULATED on the CPU: no GPU is used and nothing is timed",
    Caution.TF32_OVERRIDE: (
        "NVIDIA_TF32_OVERRIDE is set; the engine needs the same value wherever it runs"
    ),
    Caution.NEAR_CHANCE: (
        "the original model's accuracy is only {score:.1%}, and guessing gives {chance:.1%}; are "
        "the labels in the order of the samples, and the samples preprocessed?"
    ),
    Caution.CLAMPED: (
        "values beyond the range of their new type are clamped to it, so that they do not become "
        "infinity or zero, in {names:first 3}"
    ),
    Caution.PROBE_FAILED: "a CPU probe failed, so the search has less to go on: {cause}",
    Caution.DRIFT: (
        "the baseline's latency drifted by over {share:.0%} during the run; candidates are "
        "compared relative to it, and the finalists are timed in turn"
    ),
    Caution.CONSTRAINT_IGNORED: (
        "TensorRT ignored the fp32 constraint on {layers:first 3}, and rounds to fp16 there; the "
        "measured error includes that"
    ),
    Caution.CPU_FALLBACK: "ONNX Runtime has no CUDA kernel for {nodes:first 6}, and uses the CPU",
    Caution.FP16_SUMS_ESTIMATED: (
        "every fp16 product is given the error of summing in fp16, as an estimate"
    ),
    Caution.TIMING_CACHE_UNUSABLE: (
        "{path} is damaged, or from another GPU or TensorRT, so {other} is used"
    ),
    Caution.STUDY_NOT_REUSED: "{cause}, so its measurements are not reused",
    Caution.UNBUILDABLE: (
        "a build fails with {choices}, or with a layer that takes its type from there, so the "
        "search avoided that"
    ),
    Caution.NO_NARROW_KERNEL: (
        "the runtime has no narrow kernel for {choices}, so the search avoided that"
    ),
    Caution.NO_BOUND: (
        "no bound on other inputs is stated, since the policy or the study may have been tuned on "
        "the held-out items: in other batches, or by an earlier release. A new study without "
        "{--from-policy} gives one"
    ),
    Caution.HEAVY_TAIL: (
        "the winner uses {used:.0%} of the budget, and its largest errors suggest that more than "
        "{percent:.2g}% of other inputs will exceed it"
    ),
    Caution.LITTLE_ROOM: (
        "the winner uses {used:.0%} of the budget, which leaves little for other data"
    ),
    Caution.BELOW_NOISE_FLOOR: (
        "the budget on {output} is tighter than fp32's own rounding noise for this model (noise "
        "floor about {floor:.2g}), so another build may well miss it"
    ),
    Caution.NOT_QUANTISED: "no layer is in {precision}: {cause}",
    Caution.NO_FAST_PRODUCT: "no product was calibrated that has a fast kernel in it",
    Caution.STOPPED_BEFORE_QUANTISING: "the search was stopped before it tried any",
    Caution.NO_GAIN_EXPECTED: "none was expected to be both faster and within the budget",
    Caution.WRONG_WHEN_QUANTISED: "the runtime gives wrong results with it",
    Caution.NOT_TIMED_IN_TURN: "the finalists could not be timed in turn: {cause}",
    Caution.WEAK_TYPING: "{cause}, so the search turns to weakly typed ones",
    Caution.CONVOLUTIONS_MULTIPLIED: (
        "an engine whose convolutions sum in fp32 was wrong or unstable, so the search now writes "
        "those as matrix products"
    ),
    Caution.TF32_ALWAYS: "this runtime rounds fp32 products to TF32 even with TF32 turned off",
    Caution.CONSTRAINT_SUSPECTED: (
        "an engine's error is far above what its precisions explain, so TensorRT may have ignored "
        "a constraint; each engine is judged by its measured error"
    ),
    Caution.TF32_ERROR: "the error is that of TF32, although the policy turns TF32 off",
    Caution.NO_NARROW_ROUNDING: (
        "the runtime chose wider kernels than the policy allows, so this engine shows none of "
        "their rounding; {--backend simulate} shows what narrow ones would add"
    ),
    Caution.UNSTABLE: "the engine is unstable: {cause}",
    Caution.NO_CURE: "the error is far above what rounding explains, and no barrier cures it",
    Caution.OTHER_ENGINE: "{path} is not the file that the result.json beside it confirmed",
    Caution.CALIBRATION_CUT_SHORT: "calibration was cut short, so no layer is quantised",
    Caution.POLICY_ADAPTED: "the policy is adapted to do without {missing:first 12}",
    Caution.INTERRUPTED: "interrupted before any engine met the budget; no results are written",
    Caution.OTHER_GRAPH: "{change}. The search starts from what still applies",
    Caution.RENAMED: "the graph is the same but for its names: {names:first 3} were renamed",
    Caution.UNUSED_OPERATORS: (
        "the policy names operators that the model lacks: {operators:first 6}"
    ),
    Caution.UNUSED_PINS: (
        "these pins of the policy apply to no layer of this model, and are dropped: "
        "{patterns:first 6}"
    ),
    Caution.STATE_SUGGESTED: (
        "an output looks like the next value of an input, and errors that build up from step to "
        "step go unmeasured; if the samples are in order, add {options}"
    ),
    Caution.DROP_IN_POINTS: "{option} allows {points:g} points; half a point is 0.005",
    Caution.FEW_SAMPLES: (
        "with fewer than {least} samples none is kept out of the search, so the policy may fit "
        "these samples better than others"
    ),
    Caution.FEW_DISTINCT_SAMPLES: (
        "with fewer than {least} distinct samples none is kept out of the search, so the policy "
        "may fit these samples better than others"
    ),
    Caution.AXES_FIXED_BY_SAMPLES: (
        "the samples fix dynamic {axes}, so the engine will take no other size; give "
        "{--min-shapes} and {--max-shapes} for a range"
    ),
    Caution.AXES_FIXED_BY_DEFAULT: (
        "with no samples or shapes, the profile fixes dynamic {axes}, so the engine will take no "
        "other size; give {--min-shapes} and {--max-shapes} for a range"
    ),
    Caution.PROFILE_UNCHECKED: (
        "no sample runs in the profile {profile}, so it was not checked; give the model, or "
        "samples with those shapes"
    ),
    Caution.NEW_WEIGHTS: "the weights differ from those that the policy was tuned on",
    Caution.CALIBRATED_AGAIN: (
        "the weights differ from those that the policy was tuned on, so they are calibrated again"
    ),
    Caution.TUNED_ELSEWHERE: (
        "the policy was tuned {was}, and is built {now}; {--from-policy} tunes it for here"
    ),
    Caution.NO_TIME_TO_CONFIRM: (
        "confirmation checked {plain} plain runs and {replays} graph replays, not {wanted} of "
        "each, in the time allowed"
    ),
    Caution.NO_GRAPH_TO_CONFIRM: (
        "confirmation checked {plain} plain runs and {replays} graph replays, not {wanted} of "
        "each, as no CUDA graph could be captured"
    ),
    Caution.FAULTY_OPERATOR: "{operator} in {precision} {fault} on this runtime",
    Caution.SLOWER_WHEN_QUANTISED: (
        "the fastest of {builds:count build} with it took {ratio:.2f} times the time"
    ),
    Caution.COSTLIER_WHEN_QUANTISED: (
        "the fastest of {builds:count build} with it took {ratio:.2f} times the modelled cost"
    ),
    Caution.ALSO_INACCURATE: "{cause}, and was not accurate enough",
    Caution.FILE_STAYS: "{path} is yours, so it stays and is not of this run",
}
