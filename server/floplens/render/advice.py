"""Each piece of advice as a sentence."""

from collections.abc import Callable

from floplens.analysis.advice import Advice
from floplens.analysis.findings import ALIGNMENT, aligned
from floplens.analysis.model import Model
from floplens.render import units


def _weights(piece: Advice) -> str:
    return f"{units.count(piece.params)} params ({units.size(sum(f.nbytes for f in piece.findings))})"


def _attention(piece: Advice, subject: str, time: str) -> str:
    how = (
        "With need_weights=False this would run as one fused kernel"
        if subject
        else "F.scaled_dot_product_attention would run this attention as one kernel"
    )
    scores = units.size(max(finding.nbytes for finding in piece.findings))
    return f"{how}, which never stores the {scores} of scores. In the forward pass that saves {time}."


def _bias(piece: Advice, subject: str, time: str) -> str:
    saved = " and ".join(filter(None, [f"{units.count(piece.params)} params", time]))
    return f"The batch norm that follows cancels this {subject}'s bias. bias=False saves {saved}."


def _synchronisation(piece: Advice, subject: str, time: str) -> str:
    waits = "1 wait" if len(piece.findings) == 1 else f"{len(piece.findings)} waits"
    saved = " and ".join(filter(None, [f"{waits} a step", time]))
    return f"The host stops here until the GPU has caught up. Keeping the values on the GPU saves {saved}."


_MESSAGES: dict[str, Callable[[Advice, str, str], str]] = {
    "fused-attention": _attention,
    "bias-before-norm": _bias,
    "unused-parameters": lambda piece, subject, _: (
        f"{subject} never runs, and no method of the model names it. Removing it saves {_weights(piece)}."
    ),
    "plain-list": lambda piece, subject, _: (
        f"{subject} is a plain collection, so its {_weights(piece)} are not trained, saved or "
        "moved to the GPU. nn.ModuleList or nn.ModuleDict registers them."
    ),
    "synchronisation": _synchronisation,
    "tensor-cores": lambda _, side, time: (
        f"{side} is no multiple of {ALIGNMENT}. With {aligned(int(side))} the tensor cores would save {time}."
    ),
}


def message(piece: Advice, model: Model) -> str:
    assert model.figures is not None
    share = units.share(piece.saved_s, model.figures.total.forecast_s)
    time = f"~{units.duration(piece.saved_s)} on {model.target.label} ({share})"
    return _MESSAGES[piece.kind](piece, piece.findings[0].subject, time if piece.saved_s >= 1e-7 else "")
