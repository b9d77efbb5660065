"""`autotune.explain`: which stage an error comes from, which layers, and why."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.api.building import check_supported
from autotune.api.given_engine import GivenEngine, backend_for, locate
from autotune.data import Data, Shapes, ShapesByProfile
from autotune.data.axes import fits, show
from autotune.data.labels import LabelSource
from autotune.diagnose.case import Case
from autotune.diagnose.chain import Chain
from autotune.diagnose.outputs import users_outputs
from autotune.diagnose.question import Question
from autotune.evaluate.fitting import buildable, profiles_from, read_policy
from autotune.evaluate.prepare import Purpose, prepare
from autotune.evaluate.problem import Problem
from autotune.evaluate.run import load_subject, open_run
from autotune.evaluate.session import Session
from autotune.export.repro import check_repro_folder, write_repro
from autotune.frontends.pytorch import exported_for
from autotune.ir.layers import Layers
from autotune.ir.load import ModelSource
from autotune.ir.model import Model
from autotune.quantize.qdq.preparation import with_rescaled_ranges
from autotune.rewrites.canonical import layers_under, without_canonical
from autotune.rewrites.rescale import RESCALE, rescaled
from autotune.runtimes import RuntimeFactory
from autotune.runtimes.machine import has_gpu
from autotune.spec.budget import Budget, MaxErr, Metrics, Pairs
from autotune.spec.caller import option
from autotune.spec.errors import InputError
from autotune.spec.explanation import Explanation
from autotune.spec.metrics import CUSTOM
from autotune.spec.policy import Policy, SavedBudget
from autotune.spec.request import NONE, BudgetSpec, PathLike, PolicySource, Request
from autotune.spec.task import TaskFunction
from autotune.spec.tensors import Tensors

_EXPLAINING = Purpose(may_simulate=True, parallel=True, builds_in_turn=True, scales=False)


def explain(
    model: ModelSource,
    policy: PolicySource | None = None,
    *,
    data: Data | None = None,
    reference: Data | None = None,
    engine: PathLike | None = None,
    outputs: Data | None = None,
    max_err: MaxErr | None = None,
    metric: Metrics | None = None,
    tie_tol: float | None = None,
    task: TaskFunction | str | None = None,
    labels: LabelSource | None = None,
    max_drop: float | None = None,
    state: Pairs | None = None,
    mask: Pairs | None = None,
    shapes: Shapes | None = None,
    min_shapes: ShapesByProfile | None = None,
    opt_shapes: ShapesByProfile | None = None,
    max_shapes: ShapesByProfile | None = None,
    seed: int = 0,
    backend: str | RuntimeFactory = "auto",
    device: int = 0,
    plugins: PathLike | Iterable[PathLike] = (),
    save_repro: PathLike | None = None,
) -> Explanation:
    """Find out whether the export, the runtime, the precision or the caller makes outputs differ.

    Each argument is the command's option of the same name. The result has the fields of `--json`,
    such as `diagnosis.stage`. Raises InputError or BackendError, but nothing for a large error.
    """
    keywords = dict(locals())
    del keywords["engine"], keywords["outputs"], keywords["save_repro"]
    return run_explain(Request.from_keywords(**keywords), engine, outputs, save_repro)


def run_explain(
    request: Request,
    engine: PathLike | None = None,
    outputs: Data | None = None,
    save_repro: PathLike | None = None,
) -> Explanation:
    """Diagnose the outputs, or else the engine, or else the request's policy or plain fp16."""
    if outputs is not None and request.workload.data is None:
        raise InputError(f"{option('outputs')} needs {option('data')}: the inputs they came from")
    save = None
    if save_repro is not None:
        check_repro_folder(Path(save_repro))
        save = partial(write_repro, Path(save_repro))
    named = None if request.policy is None else read_policy(request.policy)
    given = None if engine is None else GivenEngine(*locate(Path(engine)), named)
    if given is not None:
        request, named = _on_runtime_of(given, request), named or given.policy_beside
    request = exported_for(request, named)
    subject = load_subject(replace(request, policy=named or Policy.uniform("fp16")))
    assert subject.model is not None
    assert subject.policy is not None
    model, policy = _as_layers_see_it(subject.model, subject.policy)
    subject = replace(subject, model=model, policy=policy)
    subject = replace(subject, origin=given.origin or subject.origin) if given else subject
    spec = _usable_budget(request.budget, policy)
    unlimited = replace(request.budget, max_err=0, metric="abs", task=NONE)
    request, questions = replace(request, budget=spec or unlimited), []

    def pose(session: Session, budget: Budget) -> Problem:
        saved = policy.options.all_profiles
        if given is not None:
            saved = given.fitted_to(model, session, request.workload)[1]
        profiles = profiles_from(model, saved, request.workload)
        problem = prepare(request, model, budget, profiles, _EXPLAINING, session.scratch)
        theirs = None if outputs is None else _fitting_outputs(outputs, problem)
        built = given.built if given else None
        questions.append(
            Question(problem, spec is not None, named is not None, built, theirs, save)
        )
        return questions[0].for_engines()

    with open_run(request, subject, _EXPLAINING, pose) as run:
        check_supported(policy, run.session, request.policy)
        return Chain(Case(run.session, questions[0], buildable(policy, run.problem))).explanation()


def _on_runtime_of(given: GivenEngine, request: Request) -> Request:
    """Return the request with a back end that runs the engine. With no GPU, ONNX is simulated."""
    asked = request.target.backend
    if asked == "auto" and given.path.suffix == ".onnx" and not has_gpu():
        asked = "simulate"
    return replace(request, target=replace(request.target, backend=backend_for(given.path, asked)))


def _fitting_outputs(source: Data, problem: Problem) -> list[Tensors]:
    """Read the application's outputs. Raises InputError if they cannot be the model's."""
    specs, expected = problem.layers.model.outputs, problem.expected.take(problem.given)
    outputs = users_outputs(source, specs, problem)
    for spec in specs:
        pairs = zip(outputs, expected.outlines, strict=True)
        shapes = [(theirs[spec.name].shape, ours[spec.name].shape) for theirs, ours in pairs]
        never_right = all(theirs != ours for theirs, ours in shapes)
        for number, (theirs, ours) in enumerate(shapes):
            is_fixed = never_right and spec.name not in problem.follow_picks
            if theirs != ours and (is_fixed or not fits(theirs, spec.shape)):
                raise InputError(
                    f"{option('outputs')} does not fit the model: output {spec.name!r} has shape "
                    f"{show(theirs)} on sample {number}, where the model gives {show(ours)}"
                )
    return outputs


def _as_layers_see_it(loaded: Model, saved: Policy) -> tuple[Model, Policy]:
    """Return the model in the policy's canonical form and rescaling, and the policy without."""
    loaded = layers_under(Layers(loaded), saved.options).model
    saved = saved.model_copy(update={"options": without_canonical(saved.options)})
    saved = with_rescaled_ranges(Layers(loaded), saved)
    loaded = rescaled(Layers(loaded), RESCALE.settings_in(saved.options)).model
    saved = saved.model_copy(update={"options": saved.options.changed({"rescale": None})})
    return loaded, saved


def _usable_budget(spec: BudgetSpec, policy: Policy) -> BudgetSpec | None:
    """Return the budget to judge by, if any. A saved one may need code that is not given."""
    saved = policy.budget or SavedBudget()
    if spec.task not in (None, NONE) or spec.labels is not None or spec.max_drop is not None:
        return spec
    if spec.max_err is None and (saved.task or not saved.max_err):
        return None
    if spec.metric is None and CUSTOM in (saved.metric, *(saved.metrics or {}).values()):
        return None if spec.max_err is None else replace(spec, metric="abs", task=NONE)
    return replace(spec, task=NONE)
