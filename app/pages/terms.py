"""The app's terms, each explained once. Pages show these beside the term, or on hovering over it."""

TERMS = {
    "run": "One model, task and prompt template.",
    "fold": "A sampled grid shows no stripes. Folded, each cell is the mean over the operands that share their last"
    " digits, or their size.",
    "place": "The answer token being predicted, counted from the end: 0 is the last, which is the units digit if each "
    "digit is a token. The earlier tokens are teacher-forced: the model is fed the right ones.",
    "accuracy": "The share of prompts whose whole answer is right.",
    "token accuracy": "The share of prompts on which this token is right, given the right tokens before it.",
    "top neurons": "The neurons with the largest effects in each layer and place, whose whole grids are stored.",
    "top labelled": "The share of the top neurons that have a label, other than an echo.",
    "median explained": "Over the top neurons, counting 0 for one with no label.",
    "false-label rate": "The share of neurons that still get a label when their activations are shuffled "
    "across prompts. It rules out noise and no more: strength and ablation carry the claim.",
    "label": "A heuristic on whose prompts the neuron is higher, or lower, than elsewhere. A neuron has up to four.",
    "primary": "The label that was fitted first. Later ones explain what it leaves.",
    "family": "The kind of rule: a range, a set of remainders, a digit pattern, and so on.",
    "variable": "What the rule reads: the operands a and b, or the result.",
    "explained": "The share of the neuron's variance that its labels predict together, on held-out prompts, "
    "beyond what the written tokens do.",
    "strength": "The share of the neuron's variance that this label predicts alone, on held-out prompts, "
    "beyond what the written tokens do.",
    "adds": "The held-out variance that this label explains beyond the earlier ones.",
    "overlap": "If k prompts match the label: the share of the neuron's k most extreme prompts that match.",
    "effect": "How far its variation over prompts moves the right token's logit: the mean of "
    "|gradient × (activation − its mean)|.",
    "contribution": "The lead, in logits, that a label carries: the mean of gradient × the change that it predicts. "
    "A neuron and those that it feeds both count, so contributions overlap.",
    "measured": "The fall in the lead, on held-out prompts, when a rule's labels are really taken out of their "
    "neurons. Only the leading heuristics are measured.",
    "control": "The same fall when as many random neurons of the same layers are moved in the same way.",
    "replay": "The model's accuracy on held-out prompts when each neuron is set to what the labels kept predict, "
    "and a neuron with none of them to its mean.",
    "mean ± s.d.": "Of its activation, over all prompts of this place.",
    "rank": "1 has the largest effect in its layer and place.",
    "direct logit": "What it adds straight to the token's logit, leaving out paths through later layers.",
    "lead": "How far it sets the token above its rival: the average answer token or, "
    "for a wrong token, the right one.",
    "trace": "A small graph for one token of one answer: the heads and neurons that raise its lead most, and their edges.",
    "total effect": "The measured fall in the lead when it alone is set to its mean, by every path.",
    "edge": "The direct effect of one head or neuron on another: the fall in the lead when only the second sees "
    "the first set to its mean.",
    "written tokens": "The share of the neuron's variance that the answer tokens already written explain. "
    "It is measured on held-out prompts, so it can fall below zero.",
    "echo": "A label that only repeats the answer tokens already written, such as a range of results at the units digit. "
    "Echoes are left out of every ranking and figure unless you ask for them.",
    "condition": "Words, such as `ends in 7` or `a is even and b is from 10 to 19`, or SQL on `prompts`.",
    "mode": "mean and zero set the neurons to that. clamp sets them to a value, and scale multiplies them by it.",
    "arm": "bag: its own neurons. random: as many from the same layers. "
    "like effect: as many with like effects and other labels.",
    "logit change": "The mean change in the right tokens' logits, summed over the answer.",
}

CONTROLS = {
    "on": "Matching prompts",
    "sample": "Prompts of each kind",
    "limit": "At most",
    "run": "Run",
    "value": "Value",
}


def control_name(keyword: str) -> str:
    """What a message calls an option. One that no page offers is sent to the command line."""
    return (
        f"“{CONTROLS[keyword]}”"
        if keyword in CONTROLS
        else f"`--{keyword.replace('_', '-')}` on the command line"
    )
