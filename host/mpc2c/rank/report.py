"""The result of the rank check: its data, its JSON format and its text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import fill
from typing import Any, Literal, Self

from mpc2c.problem.graph import NonsmoothTerm
from mpc2c.problem.nlp import Nlp
from mpc2c.signals import Array

FindingKind = Literal["kink", "jump", "dependent", "flat", "saddle", "infeasible", "unsolved"]

_MAX_POINTS = 200
_MAX_LISTED_NAMES = 6
_MAX_LISTED_ACTIVE_SETS = 16
_MAX_LISTED_TERMS = 3
_LINE_WIDTH = 96
_DOMAIN_ADVICE = (
    "Look for a cost that is unbounded below, and for a log, root or division outside its domain. "
    "Bounds or an initial guess often help."
)


@dataclass(frozen=True)
class RankFinding:
    kind: FindingKind
    fails: bool
    """Whether this finding alone makes the verdict `fails`."""
    sample_fraction: float
    """The samples that show it or, if `is_measure_zero`, that are adjacent to it."""
    is_measure_zero: bool
    """It occurs only on a boundary or at isolated points."""
    example: dict[str, float]
    points: list[list[float]]
    """Inputs where it was found. For a kink, also inputs close to it."""
    names: list[str]
    """The constraints, variables or outputs involved."""
    undetermined_outputs: list[str]
    """The outputs that it leaves with more than one optimal value."""
    message: str
    advice: str

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "fails": self.fails,
            "share": self.sample_fraction,
            "thin": self.is_measure_zero,
            "example": self.example,
            "points": self.points,
            "names": self.names,
            "undetermined": self.undetermined_outputs,
            "message": self.message,
            "advice": self.advice,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        location = data["share"], data["thin"], data["example"], data["points"]
        details = data["names"], data["undetermined"], data["message"], data["advice"]
        return cls(data["kind"], data["fails"], *location, *details)


@dataclass(frozen=True)
class ActiveSetResult:
    active: list[str]
    determinant: str
    """The determinant of the verification function's Jacobian."""
    conditions: list[str]
    """If all these expressions are positive, a KKT point is a strict minimum of full rank."""


@dataclass(frozen=True)
class ProofResult:
    proved: bool
    note: str
    """The method of the proof, or why there is none."""
    active_sets: list[ActiveSetResult] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    """The meaning of each generated symbol in the determinants."""

    @property
    def conditions(self) -> list[str]:
        return list(dict.fromkeys(c for result in self.active_sets for c in result.conditions))

    def to_json(self) -> dict[str, Any]:
        sets = [
            {"active": s.active, "determinant": s.determinant, "conditions": s.conditions}
            for s in self.active_sets
        ]
        return {
            "proved": self.proved,
            "note": self.note,
            "active_sets": sets,
            "legend": self.legend,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        sets = data["active_sets"]
        results = [ActiveSetResult(s["active"], s["determinant"], s["conditions"]) for s in sets]
        return cls(data["proved"], data["note"], results, data["legend"])


@dataclass(frozen=True)
class RankReport:
    sample_count: int
    """The number of samples tested, not counting the points that the searches visited."""
    findings: list[RankFinding]
    margins: dict[str, float]
    """The smallest `independence` and `curvature`: 1 is well conditioned, 0 is rank deficient."""
    proof: ProofResult
    smoothness_advice: str = ""
    """Names the problem's discontinuous terms or, if a solve failed, all its nonsmooth terms."""

    @property
    def verdict(self) -> Literal["proved", "holds", "fails"]:
        if any(finding.fails for finding in self.findings):
            return "fails"
        return "proved" if self.proof.proved else "holds"

    @property
    def blocks_training(self) -> bool:
        """Whether some output has no unique value for a network to learn."""
        return any(finding.undetermined_outputs for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """Serialize for check.json. The keys are part of the stored format."""
        return {
            "verdict": self.verdict,
            "blocks_training": self.blocks_training,
            "samples": self.sample_count,
            "findings": [finding.to_json() for finding in self.findings],
            "margins": self.margins,
            "proof": self.proof.to_json(),
            "conditions": self.proof.conditions,
        } | ({"smoothness_advice": self.smoothness_advice} if self.smoothness_advice else {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        findings = [RankFinding.from_json(finding) for finding in data["findings"]]
        proof, advice = ProofResult.from_json(data["proof"]), data.get("smoothness_advice", "")
        return cls(data["samples"], findings, data["margins"], proof, advice)


# cause: (kind, whether it always fails the check, message, advice)
_TEMPLATES: dict[str, tuple[FindingKind, bool, str, str]] = {
    "kink": (
        "kink",
        False,
        "The solution is continuous but not differentiable where these constraints become active: "
        "{names}.",
        "No action is needed: a network can approximate a continuous solution.",
    ),
    "program_jump": (
        "jump",
        True,
        "The optimal solution is discontinuous in {names}, by up to {percent:.3g}% of the range. "
        "A network is continuous, so its worst-case error is at least half of that.",
        "Restrict the region to one side of the discontinuity, or exclude one local minimum with "
        "a constraint. If the cost is linear, add a quadratic term.",
    ),
    "mpc_jump": (
        "jump",
        False,
        "The optimal control is discontinuous in {names}, by up to {percent:.3g}% of the range, "
        "where another local minimum becomes the global one. A network interpolates across it.",
        "No action is needed if validation passes: an MPC is validated in closed loop.",
    ),
    "tied_minima": (
        "jump",
        True,
        "Distinct local minima have equal cost and differ in {names}, so a solver may return "
        "either one at any input.",
        "Break the symmetry with a bound or a cost term.",
    ),
    "dependent": (
        "dependent",
        True,
        "These active constraints have linearly dependent gradients (LICQ fails), so their "
        "multipliers are not unique: {names}.",
        "Remove a redundant constraint. If they are dependent only at some inputs, exclude those "
        "from the region.",
    ),
    "constraint_exchange": (
        "dependent",
        False,
        "These constraints are linearly dependent only on the boundary where one replaces another "
        "in the active set: {names}. Only the multipliers can be discontinuous there.",
        "No action is needed unless a multiplier is an output.",
    ),
    "flat": (
        "flat",
        True,
        "The reduced Hessian is singular: the cost has no curvature along a feasible direction "
        "in {names}.",
        "Give {first} a weight in the cost, or fix it with a constraint. If this happens only at "
        "some inputs, exclude those from the region.",
    ),
    "saddle": (
        "saddle",
        True,
        "The solver converged to a saddle point, not a minimum: the cost decreases along {names}.",
        "Make sure that the cost is bounded below in {first}, and move the initial guess away "
        "from this point.",
    ),
    "saddle_from_guess": (
        "saddle",
        False,
        "From the initial guess alone, a solver converges to a saddle point, where the cost "
        "decreases along {names}. The samples are minima, found from other guesses.",
        "No action is needed, unless another solver also starts from this initial guess.",
    ),
    "infeasible": (
        "infeasible",
        False,
        "No feasible point was found, so a network's output is meaningless at these inputs. "
        "Violated at the solver's last iterate: {names}.",
        "If these inputs can occur, relax a constraint or soften it with a slack variable. "
        "Otherwise, exclude them from the region.",
    ),
    "unsolved": (
        "unsolved",
        False,
        "The solver did not converge to a point with finite derivatives, so these inputs have no "
        "labels. The Lagrangian's gradient is largest or not finite in: {names}.",
        _DOMAIN_ADVICE,
    ),
}


def create_finding(
    cause: str,
    nlp: Nlp,
    inputs: Array,
    names: Sequence[str],
    sample_fraction: float,
    *,
    is_measure_zero: bool = False,
    undetermined_outputs: Sequence[str] = (),
    fails: bool = False,
    jump_size: float = 0,
) -> RankFinding:
    """Fill in the template of `cause`. The first row of `inputs` is the example.

    `fails` or any `undetermined_outputs` makes it a failure. `jump_size` is a fraction of a range.
    """
    kind, always_fails, message, advice = _TEMPLATES[cause]
    listed = ("; " if any(" " in name for name in names) else ", ").join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        listed += f" and {len(names) - _MAX_LISTED_NAMES} more"
    message = message.format(names=listed or "none", percent=100 * jump_size)
    advice = advice.format(first=next(iter(names), "it"))
    if cause == "unsolved" and nlp.nonsmooth_terms:
        advice = f"{format_smoothness_advice(nlp.nonsmooth_terms)} {_DOMAIN_ADVICE}"
    if undetermined_outputs:
        message += f" The optimal value is not unique for: {', '.join(undetermined_outputs)}."
    elif cause in ("flat", "dependent"):
        message += " No output was found to be affected."
    return RankFinding(
        kind,
        always_fails or fails or bool(undetermined_outputs),
        float(sample_fraction),
        is_measure_zero,
        {signal.name: float(value) for signal, value in zip(nlp.inputs, inputs[0], strict=True)},
        inputs[:_MAX_POINTS].tolist(),
        list(names),
        list(undetermined_outputs),
        message,
        advice,
    )


def format_smoothness_advice(terms: Sequence[NonsmoothTerm]) -> str:
    """Name the first few `terms`, discontinuous ones first, and the smooth form of each."""
    terms = sorted(terms, key=lambda term: not term.is_discontinuous)
    if not terms:
        return ""
    listed = "; ".join(f"{t.text} with {t.smooth_form}" for t in terms[:_MAX_LISTED_TERMS])
    if omitted_count := len(terms[_MAX_LISTED_TERMS:]):
        listed += f"; and {omitted_count} more"
    hint = " Set eps to a few percent of the argument's range." * ("eps" in listed)
    return f"Solves can fail where the problem is not smooth. Replace {listed}.{hint}"


def format_report(report: RankReport) -> str:
    findings = map(_format_finding, report.findings)
    return "\n\n".join([format_verdict(report), *findings, _format_proof(report.proof)])


def format_verdict(report: RankReport) -> str:
    """State the verdict, its meaning, and whether the user has to act."""
    if report.verdict == "proved":
        return "proved: the KKT rank condition holds on the whole region. No action is needed."
    if report.verdict == "holds":
        summary = f"holds: the KKT rank condition is met at {report.sample_count:,} solved samples."
        if any(finding.kind in ("infeasible", "unsolved") for finding in report.findings):
            advice = report.smoothness_advice or "Check whether those inputs can occur."
            return f"{summary} Other samples have no solution. {advice}"
        return f"{summary} {report.smoothness_advice or 'No action is needed.'}"
    kinds = ", ".join(dict.fromkeys(f.kind for f in report.findings if f.fails))
    if outputs := ", ".join(
        dict.fromkeys(n for f in report.findings for n in f.undetermined_outputs)
    ):
        return f"fails ({kinds}): the inputs do not determine {outputs}. Fix the problem to train."
    return (
        f"fails ({kinds}): the KKT rank condition is not met, but no output was found to be "
        "undetermined. Training can proceed: act on the findings if validation fails."
    )


def format_extent(finding: RankFinding) -> str:
    """Describe how much of the region `finding` covers."""
    samples = f"{100 * finding.sample_fraction:.3g}% of the samples"
    if not finding.is_measure_zero:
        return f"at {samples}"
    if finding.sample_fraction:
        return f"on a boundary adjacent to at least {samples}"
    return "between the samples"


def _format_finding(finding: RankFinding) -> str:
    title = f"{finding.kind}{'' if finding.fails else ' (not a failure)'}, {format_extent(finding)}"
    example = ", ".join(f"{name}={value:.6g}" for name, value in finding.example.items())
    paragraphs = (
        fill(text, _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
        for text in (finding.message, f"Example: {example}", f"What to do: {finding.advice}")
    )
    return "\n".join([title, *paragraphs])


def format_condition(expression: str) -> str:
    """State that `expression` must be positive or, for a constant that is not, what that means."""
    if re.fullmatch(r"0|-\d[\d./e+-]*", expression):
        return f"not met: for some active set, the curvature in one direction is {expression}"
    return f"{expression} > 0"


def _format_proof(proof: ProofResult) -> str:
    lines = [fill(proof.note, _LINE_WIDTH)]
    if proof.conditions:
        lines += ["Conditions:", *(f"  {format_condition(c)}" for c in proof.conditions)]
    if proof.active_sets:
        lines.append("Determinant, for each set of active constraints:")
    for result in proof.active_sets[:_MAX_LISTED_ACTIVE_SETS]:
        remark = ", so this set must never occur" if result.determinant == "0" else ""
        lines.append(f"  {{{'; '.join(result.active)}}}: {result.determinant}{remark}")
    if omitted_count := len(proof.active_sets[_MAX_LISTED_ACTIVE_SETS:]):
        lines.append(f"  and {omitted_count} more, in the report")
    if proof.legend:
        lines += ["where:", *(f"  {symbol}: {meaning}" for symbol, meaning in proof.legend.items())]
    return "\n".join(lines)
