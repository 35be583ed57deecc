-- The neuroncat catalog. This file is the only definition of its tables and views.
-- Layers, neurons and heads count from 0. A `place` is an answer token, counted from the end: 0 is the
-- last. A `heuristic` is a SQL condition on a, b and result. Join on `run` wherever a file holds several.

CREATE TABLE neuroncat_format (version INTEGER NOT NULL);
INSERT INTO neuroncat_format VALUES (2);

-- One model, task and template.
CREATE TABLE runs (
    run VARCHAR NOT NULL,               -- readable name, unique in the file
    model VARCHAR NOT NULL,             -- hub name, folder, or the name of a model in memory
    revision VARCHAR,                   -- as asked for; the resolved commit if none was
    operator VARCHAR NOT NULL,          -- the task's name: add, weekdays, a file's name, an expression, ...
    operand_lo BIGINT NOT NULL,         -- the least and the greatest code of a and b; `operands` lists them all
    operand_hi BIGINT NOT NULL,
    template VARCHAR NOT NULL,          -- the whole prompt, with {a}, {op} and {b}
    template_name VARCHAR,              -- if it is a built-in
    template_chosen BOOLEAN NOT NULL,   -- it was the most accurate built-in
    chat BOOLEAN NOT NULL,              -- the template holds the model's chat markup, start token included
    prompts INTEGER NOT NULL,
    accuracy DOUBLE NOT NULL,
    false_label_rate DOUBLE,            -- the worst of `places`; NULL if no place could be labelled
    origin VARCHAR NOT NULL,            -- hub, folder or memory
    commit VARCHAR,                     -- the hub commit that was loaded
    adapter VARCHAR,                    -- LoRA adapter: hub name or folder
    weights VARCHAR NOT NULL,           -- the commit, or a fingerprint of the weights
    dtype VARCHAR NOT NULL,
    device VARCHAR NOT NULL,
    top INTEGER NOT NULL,               -- neurons with a grid, in each layer and place
    seed INTEGER NOT NULL,
    like_identity VARCHAR,              -- the run that gave its prompts, split and grid neurons
    identity VARCHAR NOT NULL,          -- hash of the weights and of every setting that affects results
    places INTEGER NOT NULL,
    layers INTEGER NOT NULL,
    neurons_per_layer INTEGER NOT NULL, -- with a dictionary, the features of its widest layer
    heads_per_layer INTEGER NOT NULL,
    neuron_module VARCHAR NOT NULL,     -- the transformers module whose input is the neurons, with {layer}
    packed BOOLEAN NOT NULL,            -- false: the model needed plain batches
    checks_stop BOOLEAN NOT NULL,       -- a correct answer must not be followed by a digit
    linear_writes BOOLEAN NOT NULL,     -- a neuron adds exactly activation * weight / norm_scale to a logit
    versions VARCHAR NOT NULL,          -- library versions, as JSON
    created TIMESTAMP NOT NULL,         -- UTC
    method INTEGER NOT NULL,            -- the version of the measuring and labelling method; 1 is that of 0.2.0
    tokenizer VARCHAR,                  -- hub name or folder, if it is not the model's own
    start_token BOOLEAN NOT NULL,       -- false: prompts were fed without one, as asked
    untrained BOOLEAN NOT NULL,         -- the model's architecture, with random weights drawn from `seed`
    dictionary VARCHAR,                 -- name or folder; if set, every `neuron` of this run is one of its features
    dictionary_weights VARCHAR          -- a fingerprint of it
);

-- Each run's task. Its results are in `prompts`, so nothing here is ever run. A word's code is its position.
CREATE TABLE tasks (
    run VARCHAR NOT NULL,
    expression VARCHAR,                 -- the SQL that gave the results; NULL for a Python function
    question VARCHAR NOT NULL,          -- a problem in short, with {a} and {b}
    answers VARCHAR[] NOT NULL,         -- the text of each result from 0; empty if results are written in digits
    moduli INTEGER[] NOT NULL,
    variables VARCHAR[] NOT NULL,       -- the names of its own
    a_values BIGINT[] NOT NULL,         -- read the axes through the view `operands`
    a_words VARCHAR[] NOT NULL,
    a_sampled BOOLEAN NOT NULL,
    b_values BIGINT[] NOT NULL,
    b_words VARCHAR[] NOT NULL,
    b_sampled BOOLEAN NOT NULL
);

-- Each layer of a run's dictionary, and how well it fits at the positions that predict the answer.
CREATE TABLE dictionary_layers (
    run VARCHAR NOT NULL,
    layer INTEGER NOT NULL,
    features INTEGER NOT NULL,
    alive INTEGER NOT NULL,             -- those that fire on some prompt; the others have no rows anywhere
    active DOUBLE NOT NULL,             -- how many fire at one position, on average
    reconstructed DOUBLE,               -- share of the variance within places; NULL if there is none
    library VARCHAR NOT NULL,           -- sae-lens, sparsify or own
    item VARCHAR,                       -- its subfolder, or its id in a release
    neuronpedia VARCHAR,                -- such as gpt2-small/9-res-jb
    reads VARCHAR NOT NULL,             -- block_input, norm_input, normalised, mlp_input, mlp_output, mlp_joined or block_output
    read_module VARCHAR NOT NULL,       -- the transformers module whose input or output that is
    writes VARCHAR NOT NULL,
    write_module VARCHAR NOT NULL,
    centred BOOLEAN NOT NULL,           -- each token's own mean is taken off what it reads
    epsilon DOUBLE                      -- if that is then divided by sqrt(its mean square + epsilon)
);

-- Accuracy on some held-out prompts, and with the dictionary's reconstruction in place of what it stands for.
CREATE TABLE splices (
    run VARCHAR NOT NULL,
    prompts INTEGER NOT NULL,
    intact DOUBLE NOT NULL,
    spliced DOUBLE NOT NULL
);

-- Each answer token of a run.
CREATE TABLE places (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    prompts INTEGER NOT NULL,           -- those whose answer has this place
    accuracy DOUBLE NOT NULL,           -- of this token, with earlier ones forced
    false_label_rate DOUBLE,            -- share of shuffled neurons that got a label; NULL: too few prompts
    chance DOUBLE                       -- held-out variance that 1 shuffled neuron in 200 reaches
);

CREATE TABLE prompts (
    run VARCHAR NOT NULL,
    a BIGINT NOT NULL,
    b BIGINT NOT NULL,
    result BIGINT NOT NULL,
    text VARCHAR NOT NULL,
    token_ids INTEGER[] NOT NULL,       -- the exact ids fed before the answer
    answer_ids INTEGER[] NOT NULL,
    correct BOOLEAN NOT NULL,
    held_out BOOLEAN NOT NULL,          -- false: in the half on which everything is chosen and fitted
    next_id INTEGER,                    -- the token predicted after the right answer, if the run checks the stop
    answer VARCHAR NOT NULL,            -- the result as it is written
    variables MAP(VARCHAR, BIGINT)      -- the task's own, as in variables['carry']; NULL if it has none
);

-- What the model says at each place of each prompt, with the earlier answer tokens forced.
CREATE TABLE predictions (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    a BIGINT NOT NULL,
    b BIGINT NOT NULL,
    answer_id INTEGER NOT NULL,
    predicted_id INTEGER NOT NULL,      -- its text is in `tokens`
    answer_logit FLOAT NOT NULL,
    predicted_logit FLOAT NOT NULL,
    mean_answer_logit FLOAT NOT NULL,   -- over all of the run's answer tokens
    norm_scale FLOAT NOT NULL           -- what the final norm divides the residual stream by
);

-- The run's answer tokens, and every other token that it predicted.
CREATE TABLE tokens (
    run VARCHAR NOT NULL,
    token_id INTEGER NOT NULL,
    token VARCHAR NOT NULL,
    is_answer BOOLEAN NOT NULL,
    weight_index INTEGER                -- from 0, its position in `neuron_outputs.weights`, if it has one
);

-- Read through the view `neurons`.
CREATE TABLE stored_neurons (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    mean_activation FLOAT NOT NULL,     -- over all prompts of the place
    std_activation FLOAT NOT NULL,
    direct_logit FLOAT,                 -- mean direct contribution to the right token's logit
    effect FLOAT NOT NULL,              -- mean |gradient * (activation - mean)| on a sample of fitting prompts
    rank INTEGER NOT NULL,              -- 1 has the largest effect in its run, place and layer
    contribution FLOAT,                 -- of its labels together, without an echo
    explained FLOAT,                    -- held-out variance that its labels explain together; NULL: none but an echo
    forced_token_explained FLOAT,       -- held-out variance that the answer tokens already written explain
    is_top BOOLEAN NOT NULL,            -- the ingest kept its grid, and tried every family on it
    has_grid BOOLEAN NOT NULL,          -- it is a top neuron, or was recorded later
    held_out_effect FLOAT NOT NULL,     -- the effect again, on held-out prompts: how far to trust the rank
    fitting_mean FLOAT NOT NULL,        -- mean activation over the fitting half
    fires INTEGER,                      -- a feature: on how many of the place's prompts it is not zero
    period_a FLOAT, phase_a FLOAT, periodic_a FLOAT,    -- see `neuron_periods`
    period_b FLOAT, phase_b FLOAT, periodic_b FLOAT,
    period_result FLOAT, phase_result FLOAT, periodic_result FLOAT
);

-- Read through the view `neuron_labels`. Except for an echo, variance explained is beyond the tokens already written.
CREATE TABLE stored_labels (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    heuristic VARCHAR NOT NULL,
    polarity INTEGER NOT NULL,          -- +1: the neuron is higher where the heuristic holds; -1: lower
    explained FLOAT NOT NULL,           -- held-out variance explained by this label alone
    turn INTEGER NOT NULL,              -- 1 for the primary label, then 2, 3, 4; an echo comes last
    added FLOAT NOT NULL,               -- held-out variance that it adds to the earlier labels
    beyond_forced_token FLOAT NOT NULL, -- held-out variance that it adds to the tokens already written; 0 for a new run's echo
    is_echo BOOLEAN NOT NULL,           -- the answer tokens already written account for the label
    active_inside BOOLEAN NOT NULL,     -- the neuron is further from zero where the heuristic holds than elsewhere
    contribution FLOAT,                 -- the lead that it carries: mean of gradient * coefficient * (mask - its mean)
    held_out_contribution FLOAT,        -- the same on held-out prompts
    sampled INTEGER,                    -- fitting prompts with a gradient on the rule's rarer side; with 0, no contribution
    baseline FLOAT NOT NULL,            -- the labels predict: baseline + the coefficients of those that hold
    coefficient FLOAT NOT NULL,
    overlap FLOAT,                      -- share of the k most extreme prompts among its k; needs a grid
    direct_score FLOAT,                 -- correlation of its swing with the weight on each prompt's answer
    effect FLOAT NOT NULL,              -- these three are the neuron's
    rank INTEGER NOT NULL,
    is_top BOOLEAN NOT NULL
);

-- The heuristics that a run's labels use.
CREATE TABLE heuristics (
    run VARCHAR NOT NULL,
    heuristic VARCHAR NOT NULL,
    family VARCHAR NOT NULL,
    variable VARCHAR NOT NULL,          -- what it reads: 'a', 'b', 'result', 'a, b', ...
    description VARCHAR NOT NULL,
    prompts INTEGER NOT NULL            -- how many of the run's prompts match
);

-- A heuristic is its terms joined by AND. Each row sets one of: lo and hi, modulus and residues, pattern, among.
CREATE TABLE stored_terms (
    run VARCHAR NOT NULL,
    heuristic VARCHAR NOT NULL,
    term INTEGER NOT NULL,
    variable VARCHAR NOT NULL,          -- a, b, result, an expression such as 'a - b', or a task's own
    lo BIGINT,                          -- both ends are included; NULL is an open end
    hi BIGINT,
    modulus INTEGER,
    residues INTEGER[],                 -- the values of SQL's variable % modulus, which are negative below zero
    pattern VARCHAR,                    -- the last digits; _ is any digit
    among BIGINT[],
    frequency INTEGER                   -- if the residues are the crests of a wave of period modulus / frequency
);

-- Each of a place's leading heuristics that is nearly equal to one with a larger contribution.
CREATE TABLE heuristic_leaders (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    heuristic VARCHAR NOT NULL,
    leader VARCHAR NOT NULL
);

-- The fall in the lead when a leader's labels are taken out of their neurons. Read through `heuristic_contributions`.
CREATE TABLE stored_measurements (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    heuristic VARCHAR NOT NULL,
    measured FLOAT NOT NULL,            -- on held-out prompts; low and high bound a 95% interval
    low FLOAT,
    high FLOAT,
    control FLOAT NOT NULL,             -- as many random neurons of the same layers, moved in the same way
    control_low FLOAT,
    control_high FLOAT
);

-- The fitting prompts on which gradients were taken, and the top neurons' gradients. Read through `neuron_gradients`.
CREATE TABLE stored_samples (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    position INTEGER NOT NULL,          -- from 0, in `stored_gradients.gradients`
    a BIGINT NOT NULL,
    b BIGINT NOT NULL
);

CREATE TABLE stored_gradients (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    gradients FLOAT[] NOT NULL
);

-- Attribution of each attention head, as means over a sample of fitting prompts.
CREATE TABLE heads (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    head INTEGER NOT NULL,
    direct_logit FLOAT,
    effect FLOAT NOT NULL,
    held_out_effect FLOAT NOT NULL,
    attention_to_a FLOAT,               -- summed over the operand's tokens
    attention_to_operator FLOAT,        -- NULL if the template does not show the operator
    attention_to_b FLOAT
);

-- Whole operand grids of the top neurons. Read through the view `activations`.
CREATE TABLE grids (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    low FLOAT NOT NULL,
    step FLOAT NOT NULL,
    cells BLOB NOT NULL                 -- a byte a cell, by a then b: 0 is missing, else low + (byte - 1) * step
);

-- What each neuron with a grid writes. A weight is logit per unit of activation, before norm_scale.
CREATE TABLE neuron_outputs (
    run VARCHAR NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    weights FLOAT[] NOT NULL,           -- read through the view `neuron_weights`
    promoted VARCHAR[] NOT NULL,        -- over the whole vocabulary, for a positive activation
    promoted_weights FLOAT[] NOT NULL,
    suppressed VARCHAR[] NOT NULL,
    suppressed_weights FLOAT[] NOT NULL
);

-- The answers that a top neuron promotes, as a heuristic on the result.
CREATE TABLE neuron_writes (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    heuristic VARCHAR NOT NULL,
    polarity INTEGER NOT NULL,          -- +1: a positive activation promotes these answers; -1: suppresses them
    explained FLOAT NOT NULL            -- share of the variance, over prompts, of its weight on the answer
);

-- For each top neuron, the others at its place whose grids are most alike.
CREATE TABLE similar_neurons (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    other_layer INTEGER NOT NULL,
    other_neuron INTEGER NOT NULL,
    correlation FLOAT NOT NULL          -- negative: the same picture in the other polarity
);

-- The primary label that each top neuron gets when the two halves swap roles: how stable labels are.
CREATE TABLE swapped_labels (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    heuristic VARCHAR NOT NULL,
    polarity INTEGER NOT NULL,
    explained FLOAT NOT NULL
);

-- The published labelling rule, filled on request. Most of these are chance: compare the shuffled rows.
CREATE TABLE paper_labels (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    shuffled BOOLEAN NOT NULL,          -- true: from the same activations, shuffled across prompts
    family VARCHAR NOT NULL,
    heuristic VARCHAR NOT NULL,         -- the family's best rule on this variable
    variable VARCHAR NOT NULL,
    score FLOAT NOT NULL
);

-- What a user wrote about a neuron.
CREATE TABLE neuron_notes (
    run VARCHAR NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    note VARCHAR NOT NULL
);

-- Each place of a run that `neuroncat extract` cut down. The tables of neurons then hold only those that were kept.
CREATE TABLE extracts (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    source_identity VARCHAR NOT NULL,   -- of the whole run
    top INTEGER NOT NULL,               -- how many leading neurons were asked for
    kept INTEGER NOT NULL,              -- those, and the neurons of the leading heuristics, bags and traces
    neurons INTEGER NOT NULL,           -- these three are the whole run's
    top_labelled DOUBLE,
    median_explained DOUBLE
);

-- Sums over the labels that an extract leaves out, other than echoes. They keep the views of contributions whole.
CREATE TABLE omitted_labels (
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    heuristic VARCHAR NOT NULL,
    labels INTEGER NOT NULL,
    best FLOAT NOT NULL,                -- the most that one of them explains
    contribution DOUBLE,
    held_out_contribution DOUBLE
);

-- A named set of one run's neurons. An edit moves its results to a copy with the old members: an edition.
CREATE TABLE bags (
    bag VARCHAR NOT NULL,               -- unique in the file
    run VARCHAR NOT NULL,
    recipe VARCHAR NOT NULL,            -- how it was made; only ever shown
    target VARCHAR,                     -- the prompts that it was made for, in words; they are in `bag_prompts`
    created TIMESTAMP NOT NULL,
    note VARCHAR,
    edited_into VARCHAR                 -- for an edition, the bag that it became
);

CREATE TABLE bag_neurons (
    bag VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    priority INTEGER NOT NULL,          -- 1 is the most important; a smaller size keeps the first ones
    heuristics VARCHAR[] NOT NULL       -- the labels that brought it in
);

CREATE TABLE bag_prompts (
    bag VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    a BIGINT NOT NULL,
    b BIGINT NOT NULL
);

-- An `experiment` is a hash of all that decides a result, so repeating one stores nothing twice.
-- For a bag's result, a hash of the bag's name follows after a dash.
CREATE TABLE ablations (
    experiment VARCHAR NOT NULL,
    bag VARCHAR NOT NULL,
    run VARCHAR NOT NULL,               -- whose model, prompts and means were used; need not be the bag's own
    mode VARCHAR NOT NULL,              -- mean, zero, clamp or scale
    matching VARCHAR NOT NULL,          -- which prompts count as matching, in words
    seed INTEGER NOT NULL,
    created TIMESTAMP NOT NULL
);

-- The neurons of each arm: 'bag', 'random' (same layers) and 'like_effect' (like effect, other labels).
CREATE TABLE ablation_neurons (
    experiment VARCHAR NOT NULL,
    bag VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    priority INTEGER NOT NULL,
    place INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    neuron INTEGER NOT NULL,
    effect FLOAT NOT NULL,
    value FLOAT NOT NULL                -- what the neuron was set to; under `scale`, multiplied by
);

-- One row for each prompt, arm and size.
CREATE TABLE ablation_results (
    experiment VARCHAR NOT NULL,
    bag VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    mode VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    size INTEGER NOT NULL,
    a BIGINT NOT NULL,
    b BIGINT NOT NULL,
    matches BOOLEAN NOT NULL,
    correct_before BOOLEAN NOT NULL,
    correct BOOLEAN NOT NULL,
    logit_change FLOAT NOT NULL         -- of the right tokens, summed over the places
);

-- One row for each prompt and chosen value.
CREATE TABLE steering_results (
    experiment VARCHAR NOT NULL,
    bag VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    variable VARCHAR NOT NULL,          -- such as 'result % 10'; only ever shown
    mode VARCHAR NOT NULL,              -- clamp or shift
    scale DOUBLE NOT NULL,
    chosen BIGINT NOT NULL,
    a BIGINT NOT NULL,
    b BIGINT NOT NULL,
    said VARCHAR NOT NULL,              -- the answer, with the model's tokens at the bag's places
    followed_before BOOLEAN NOT NULL,
    followed BOOLEAN NOT NULL
);

-- Accuracy with every neuron set to what some labels predict, or else to its mean.
CREATE TABLE replay_results (
    experiment VARCHAR NOT NULL,
    bag VARCHAR,                        -- NULL: the whole run's labels
    run VARCHAR NOT NULL,
    turn INTEGER NOT NULL,
    place INTEGER,                      -- NULL: the whole answer, which is right if each of its places is
    arm VARCHAR NOT NULL,               -- intact, means, labels, operand_labels or other_prompt
    labels INTEGER,                     -- only so many, of the largest contribution; NULL: all of the arm's
    layers INTEGER[],                   -- only these layers were replaced; NULL: all
    prompts INTEGER NOT NULL,
    accuracy DOUBLE NOT NULL,           -- the right token beats every other answer token
    low DOUBLE NOT NULL,
    high DOUBLE NOT NULL,
    created TIMESTAMP NOT NULL
);

-- One `neuroncat study`, on a run or on a pairs file. Its rows are in the four tables below.
-- Choices are made on fitting prompts and figures measured on held-out ones; low and high bound a 95% interval.
CREATE TABLE studies (
    experiment VARCHAR NOT NULL,
    run VARCHAR,                        -- NULL for a pairs file
    study VARCHAR NOT NULL,
    model VARCHAR NOT NULL,
    weights VARCHAR NOT NULL,
    pairs VARCHAR,                      -- the pairs file's name
    pairs_hash VARCHAR,                 -- of its cells, so saving it in another way changes nothing
    settings VARCHAR NOT NULL,          -- the options that the study reads, as JSON
    notes VARCHAR[] NOT NULL,           -- what to know before quoting it; only ever shown
    created TIMESTAMP NOT NULL,
    method INTEGER NOT NULL             -- as in `runs`
);

-- Each figure of a study, beside its control. A study leaves NULL the columns that it does not vary.
CREATE TABLE study_results (
    experiment VARCHAR NOT NULL,
    run VARCHAR,
    turn INTEGER NOT NULL,              -- the order in which the study gives its rows
    measure VARCHAR NOT NULL,           -- accuracy, faithfulness, logit difference, ...
    condition VARCHAR,                  -- what was done, or to which task; only ever shown
    cases VARCHAR,                      -- which of the prompts: carry, matching, wrong, ...
    place INTEGER,
    layer INTEGER,
    neuron INTEGER,
    size INTEGER,                       -- how many heads or neurons
    prompts INTEGER NOT NULL,
    intact DOUBLE,                      -- the measure with no intervention
    value DOUBLE,
    low DOUBLE,
    high DOUBLE,
    control DOUBLE,
    control_low DOUBLE,
    control_high DOUBLE
);

-- Activation and path patching. An effect is the fall in the answer's logit less the counterfactual answer's.
CREATE TABLE patching_effects (
    experiment VARCHAR NOT NULL,
    run VARCHAR,
    turn INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    head INTEGER,                       -- NULL: the layer's MLP
    position VARCHAR NOT NULL,          -- a token group, 'rest', 'answer' (those that predict it) or 'all'
    arm VARCHAR NOT NULL,               -- patched exactly: 'top' by estimate, or 'random'; else 'estimated'
    effect DOUBLE NOT NULL,             -- on held-out pairs
    low DOUBLE,
    high DOUBLE,
    share DOUBLE,                       -- of the gap between prompts and counterfactuals; NULL: no clear gap
    paper_effect DOUBLE,                -- the bag-of-heuristics paper's ratio of probabilities, if patched exactly
    estimate DOUBLE NOT NULL,           -- from gradients, on fitting pairs
    held_out_estimate DOUBLE NOT NULL
);

-- Each head's direct contribution to the logit difference, by the tokens that it came from.
CREATE TABLE head_sources (
    experiment VARCHAR NOT NULL,
    run VARCHAR,
    turn INTEGER NOT NULL,
    layer INTEGER NOT NULL,
    head INTEGER NOT NULL,
    class VARCHAR NOT NULL,             -- the source that dominates on fitting pairs, or 'mixed'
    source VARCHAR NOT NULL,            -- a token group, or 'rest'
    attention DOUBLE NOT NULL,
    direct_logit DOUBLE NOT NULL,
    low DOUBLE,
    high DOUBLE
);

-- The study `edges`: mean direct effects among the leading heads and neurons, at the position that predicts a place.
CREATE TABLE mean_edges (
    experiment VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    turn INTEGER NOT NULL,
    place INTEGER NOT NULL,
    source VARCHAR NOT NULL,            -- such as H24.2 or N24:1679
    source_kind VARCHAR NOT NULL,       -- head, or unit for a neuron
    source_layer INTEGER NOT NULL,
    source_number INTEGER NOT NULL,     -- of the head or neuron
    target VARCHAR NOT NULL,
    target_kind VARCHAR NOT NULL,       -- head, unit or logit
    target_layer INTEGER,
    target_number INTEGER,
    weight DOUBLE NOT NULL,             -- the fall in the lead by this path alone: exact to the logit, else first-order
    low DOUBLE,
    high DOUBLE
);

-- One `neuroncat trace`. Its rows are in the three tables below. To remove a node is to set it to its mean.
CREATE TABLE traces (
    experiment VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    prompt VARCHAR NOT NULL,            -- as people write it, such as '36 + 59'
    a BIGINT NOT NULL,
    b BIGINT NOT NULL,
    place INTEGER NOT NULL,
    tokens VARCHAR[] NOT NULL,          -- all that the model was fed; the last one predicts the place
    token VARCHAR NOT NULL,             -- what it predicts
    right_token VARCHAR NOT NULL,
    lead DOUBLE NOT NULL,               -- over the average answer token or, if it is wrong, over the right one
    size INTEGER NOT NULL,              -- how many heads and neurons were asked for
    seed INTEGER NOT NULL,
    created TIMESTAMP NOT NULL
);

CREATE TABLE trace_nodes (
    experiment VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    turn INTEGER NOT NULL,
    node VARCHAR NOT NULL,              -- T21, H24.2 or N24:1679; N0:140@25 is at an earlier position than the last
    kind VARCHAR NOT NULL,              -- token, head, or unit for a neuron
    layer INTEGER,
    number INTEGER,                     -- of the head or neuron
    position INTEGER NOT NULL,          -- from 0, in `traces.tokens`
    place INTEGER,                      -- that this position predicts, if any
    effect DOUBLE NOT NULL,             -- the measured fall in the lead when it alone is removed
    fold VARCHAR NOT NULL,              -- units of one heuristic share this name, which is that of one of them
    fold_effect DOUBLE NOT NULL,        -- the fall when the whole fold is removed
    activation DOUBLE,
    mean_activation DOUBLE,             -- what it is set to
    heuristic VARCHAR,                  -- the label that predicts the most of activation - mean_activation
    holds BOOLEAN,                      -- on this prompt
    is_echo BOOLEAN,
    accounted DOUBLE,                   -- the share of that swing which the label predicts
    attention FLOAT[],                  -- a head's, to each position up to its own
    reads INTEGER                       -- the position, from the first operand on, that it attends to most
);

-- The strongest edges of a trace, and every edge to the node 'logit'.
CREATE TABLE trace_edges (
    experiment VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    turn INTEGER NOT NULL,
    source VARCHAR NOT NULL,
    target VARCHAR NOT NULL,
    weight DOUBLE NOT NULL              -- the fall in the lead by this direct path alone, by exact path patching
);

CREATE TABLE trace_checks (
    experiment VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    turn INTEGER NOT NULL,
    arm VARCHAR NOT NULL,               -- removed; kept: all others are; kept_last: all others at the last position are
    lead DOUBLE NOT NULL,               -- with the trace's heads and neurons
    random_leads DOUBLE[] NOT NULL,     -- with as many random ones of the same layers and positions, for each draw
    empty_lead DOUBLE NOT NULL          -- with none
);

-- The strongest sinusoid in each variable, where it explains 10% of held-out variance:
-- the neuron follows cos(2 * pi * (variable - phase) / period), so it peaks where variable = phase.
CREATE VIEW neuron_periods AS
SELECT run, place, layer, neuron, variable, period, phase, share AS explained, effect, rank
FROM stored_neurons UNPIVOT ((period, phase, share) FOR variable IN (
    (period_a, phase_a, periodic_a) AS a,
    (period_b, phase_b, periodic_b) AS b,
    (period_result, phase_result, periodic_result) AS result
));

-- Every neuron at every place. `period` and `phase` are those of its most periodic variable.
CREATE VIEW neurons AS
SELECT
    * EXCLUDE (period_a, phase_a, periodic_a, period_b, phase_b, periodic_b,
               period_result, phase_result, periodic_result),
    CASE greatest(periodic_a, periodic_b, periodic_result)
        WHEN periodic_result THEN 'result' WHEN periodic_a THEN 'a' WHEN periodic_b THEN 'b'
    END AS period_variable,
    CASE period_variable WHEN 'a' THEN period_a WHEN 'b' THEN period_b ELSE period_result END AS period,
    CASE period_variable WHEN 'a' THEN phase_a WHEN 'b' THEN phase_b ELSE phase_result END AS phase
FROM stored_neurons;

-- Up to four labels a neuron, and an echo. A direct label promotes the answers that it fires for.
CREATE VIEW neuron_labels AS
SELECT
    run, model, operator, place, layer, neuron, heuristic, family, variable, polarity, explained, overlap,
    turn = 1 AND NOT is_echo AS is_primary, effect, rank, description, turn, added, beyond_forced_token, baseline,
    coefficient, direct_score, direct_score >= 0.5 AS is_direct, is_echo, is_top, active_inside,
    if(active_inside, heuristic, 'NOT (' || heuristic || ')') AS active_when,
    contribution, held_out_contribution, sampled
FROM stored_labels JOIN heuristics USING (run, heuristic) JOIN runs USING (run);

-- Each heuristic's labels at a place, summed over the whole run, in an extract too. Echoes are left out.
CREATE VIEW label_totals AS
SELECT run, place, heuristic, sum(labels)::BIGINT AS labels, max(best) AS best, sum(contribution) AS contribution,
    sum(held_out_contribution) AS held_out_contribution
FROM (
    SELECT run, place, heuristic, 1 AS labels, explained AS best, contribution, held_out_contribution
    FROM stored_labels WHERE NOT is_echo UNION ALL FROM omitted_labels
) GROUP BY ALL;

-- What the model uses: contributions summed over all labels of a heuristic and of those nearly equal to it.
CREATE VIEW heuristic_contributions AS
SELECT run, place, heuristic, description, family, variable, rules, labels, contribution, held_out_contribution,
    measured, low, high, control, control_low, control_high
FROM (
    SELECT run, place, coalesce(leader, label_totals.heuristic) AS heuristic, count(*) AS rules,
        sum(labels)::BIGINT AS labels, sum(contribution) AS contribution, sum(held_out_contribution) AS held_out_contribution
    FROM label_totals LEFT JOIN heuristic_leaders USING (run, place, heuristic) GROUP BY 1, 2, 3
) JOIN heuristics USING (run, heuristic) LEFT JOIN stored_measurements USING (run, place, heuristic);

CREATE VIEW family_contributions AS
SELECT run, place, family, count(*) AS rules, sum(labels)::BIGINT AS labels,
    sum(contribution) AS contribution, sum(held_out_contribution) AS held_out_contribution
FROM label_totals JOIN heuristics USING (run, heuristic) GROUP BY ALL;

-- The gradient of the lead at each top neuron, on a sample of fitting prompts.
CREATE VIEW neuron_gradients AS
SELECT run, place, layer, neuron, a, b, gradients[position + 1] AS gradient
FROM stored_gradients JOIN stored_samples USING (run, place);

CREATE VIEW heuristic_terms AS SELECT DISTINCT * EXCLUDE (run) FROM stored_terms;

-- Which of a run's heuristics hold on which prompt. Filter it by prompt or by heuristic: the whole is huge.
CREATE VIEW prompt_heuristics AS
SELECT run, a, b, heuristic
FROM (
    SELECT *, CASE form
        WHEN 'a' THEN a
        WHEN 'b' THEN b
        WHEN 'result' THEN result
        WHEN 'a + b' THEN a + b
        WHEN 'a - b' THEN a - b
        WHEN 'abs(a)' THEN abs(a)
        WHEN 'abs(b)' THEN abs(b)
        WHEN 'abs(result)' THEN abs(result)
        WHEN 'abs(a - b)' THEN abs(a - b)
        WHEN 'least(a, b)' THEN least(a, b)
        WHEN 'greatest(a, b)' THEN greatest(a, b)
        WHEN 'a % N + b % N' THEN a % unit + b % unit
        WHEN 'a % N - b % N' THEN a % unit - b % unit
        WHEN 'a // N % N + b // N % N' THEN a // unit % 10 + b // unit % 10
        WHEN 'a // N % N - b // N % N' THEN a // unit % 10 - b // unit % 10
        WHEN 'a // N' THEN a // unit
        WHEN 'b // N' THEN b // unit
        WHEN 'result // N' THEN result // unit
        WHEN 'abs(a) // N' THEN abs(a) // unit
        WHEN 'abs(b) // N' THEN abs(b) // unit
        WHEN 'abs(result) // N' THEN abs(result) // unit
        ELSE variables[variable]
    END AS value
    FROM prompts JOIN (
        SELECT *, regexp_replace(variable, '10+', 'N', 'g') AS form,
            try_cast(regexp_extract(variable, '10+') AS BIGINT) AS unit
        FROM stored_terms
    ) USING (run)
)
GROUP BY run, a, b, heuristic
HAVING bool_and(CASE
    WHEN modulus IS NOT NULL THEN list_contains(residues, value % modulus)
    WHEN pattern IS NOT NULL THEN right(printf('%06d', abs(value)), length(pattern)) LIKE pattern
    WHEN among IS NOT NULL THEN list_contains(among, value)
    ELSE value BETWEEN coalesce(lo, value) AND coalesce(hi, value)
END);

-- The values of a and of b, in the order of a grid's rows and columns.
CREATE VIEW operands AS
SELECT run, operand, position, codes[position + 1] AS value, coalesce(words[position + 1], value::VARCHAR) AS text
FROM (
    SELECT run, 'a' AS operand, a_values AS codes, a_words AS words, unnest(range(len(codes))) AS position FROM tasks
    UNION ALL
    SELECT run, 'b', b_values, b_words, unnest(range(len(b_values))) FROM tasks
);

-- Each top neuron's activation on each prompt, to within 0.2% of its range. Filter it by neuron or by prompt.
CREATE VIEW activations AS
SELECT run, place, layer, neuron, a, b, low + (('0x' || hex(cells[cell:cell]))::INTEGER - 1) * step AS value
FROM grids JOIN (
    SELECT run, place, a, b, a_position * width + b_position + 1 AS cell
    FROM predictions
    JOIN (SELECT run, value AS a, position AS a_position FROM operands WHERE operand = 'a') USING (run, a)
    JOIN (SELECT run, value AS b, position AS b_position FROM operands WHERE operand = 'b') USING (run, b)
    JOIN (SELECT run, len(b_values) AS width FROM tasks) USING (run)
) USING (run, place);

-- Each top neuron's weight on each answer token, and on the commonest wrong predictions.
CREATE VIEW neuron_weights AS
SELECT run, layer, neuron, token_id, token, is_answer, weights[weight_index + 1] AS weight
FROM neuron_outputs JOIN tokens USING (run)
WHERE weight_index IS NOT NULL;
