"""How to read each command's table."""

ABLATION = """\
`before` and `after` are accuracy on `n` held-out prompts, and `low` to `high` is the 95% interval of `after`.
The arm `bag` ablates the bag's neurons. The controls ablate as many others: `random` ones from the same layers,
and ones that follow other rules but move the logits as much (`like_effect`)."""

STEERING = """\
The share of `n` held-out prompts whose answer has the `chosen` value: `before` steering, and with it (`followed`).
`low` to `high` is the 95% interval of the latter."""

REPLAY = """\
Accuracy on held-out prompts, with its 95% interval. In each arm, the neurons are set to:
  intact          their own activations
  means           their means
  labels          what the best so many labels predict, or all labels
  operand_labels  the same, without the labels on the result, a sum or a difference
  other_prompt    what the labels predict for another prompt; it counts as right if the model gives that one's token
A label on the result hands the model its answer, so read each row of `labels` beside that of `operand_labels`."""

HEURISTICS = """\
Figures are in logits: how far the labels lift the right token above the mean of the answer tokens.
They overlap, since a neuron and those that it feeds both count. A row stands for `rules` nearly equal rules."""

MEASURED = """
`contribution` is estimated from gradients. `measured` is what is lost when the rule is taken out of its neurons,
with a 95% interval from `low` to `high`, and `control` is the same for random neurons."""

SIMILAR = """\
`correlation` is between two neurons' activations over all prompts. `heuristic` is the other's first label:
it is high there if `polarity` is 1, and low if -1."""

CLUSTERS = "`likeness` is a neuron's mean absolute correlation with the others of its cluster."

PAPER_LABELS = (
    "The share of the top neurons that pass, and the share that pass when their activations are shuffled."
)
